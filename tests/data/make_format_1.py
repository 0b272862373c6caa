"""The tree in the committed checkpoints of formats 1 and 2, which must never be rewritten."""

from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax

import optax_biascorr as bc

EXTRA = {"position": 2**70, "name": "é"}


def create_tree():
    """Returns each transformation's state and each kind of leaf, with values derived from paths."""
    params = {
        "half": jnp.ones((2, 3), jnp.bfloat16),
        "full": jnp.ones(3),
        "z": jnp.ones(1, complex),
    }
    groups = {
        "a": bc.adamw(optax.constant_schedule(1.0), nu_dtype=jnp.bfloat16, lazy="row"),
        "b": bc.amsgrad(1.0),
        "c": bc.radam(1.0),
    }
    tx = bc.accumulate(bc.guard(optax.partition(groups, {"half": "a", "full": "b", "z": "c"})), 2)

    def fill_leaf(path, leaf):
        # In the stored checkpoint, the per-group factors of "half" are keyed by index.
        start = len(jax.tree_util.keystr(path, simple=True).replace(".half@0", "0"))
        start = 1 if leaf.dtype == jnp.int8 else start  # The stored flags are booleans.
        return jnp.asarray((start + np.arange(leaf.size)).reshape(leaf.shape).astype(leaf.dtype))

    arrays = jax.tree.map_with_path(fill_leaf, {"params": params, "state": tx.init(params)})
    return arrays | {
        "large": jnp.arange(2**14 + 1),  # too large to be packed with the others
        "key": jax.random.key(7),
        "others": [3, 0.1, "text", np.arange(2.0), np.ones(0)],
    }


if __name__ == "__main__":
    bc.Checkpointer(Path(__file__).with_name("format_2")).save(5, create_tree(), EXTRA)
