"""Helpers that run an optimizer, and a float64 reference Adam."""

import functools
import subprocess
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax

import optax_biascorr as bc

ROOT = Path(__file__).parent.parent
DATA = ROOT / "tests" / "data"
BF16_MOMENTS = {"mu_dtype": jnp.bfloat16, "nu_dtype": jnp.bfloat16}


def sample_normal(*shape, seed=0, dtype=np.float32):
    return jax.device_put(np.random.default_rng(seed).standard_normal(shape).astype(dtype))


def create_small_tree(*steps, seed=0, dtype=np.float32):
    """Returns params, or a sequence of gradients for them if a step count is given."""
    return {
        "b": sample_normal(*steps, 3, seed=2 * seed, dtype=dtype),
        "w": sample_normal(*steps, 4, 3, seed=2 * seed + 1, dtype=dtype),
    }


def index_tree(tree, index):
    """Indexes each leaf, with NumPy where possible to avoid compilation."""

    def index_leaf(x):
        is_plain = isinstance(x, jax.Array) and not isinstance(x, jax.core.Tracer)
        return jax.device_put(np.asarray(x)[index]) if is_plain else x[index]

    return jax.tree.map(index_leaf, tree)


def take_optax_step(tx, params, state, gradient, **extra_args):
    updates, state = tx.update(gradient, state, params, **extra_args)
    return optax.apply_updates(params, updates), state


def scan_updates(tx, params, gradients, state=None, **extra_args):
    """Scans over the leading axis. Returns all updates, the final params and the final state."""

    def body(carry, inputs):
        updates, state = tx.update(inputs[0], carry[1], carry[0], **inputs[1])
        return (optax.apply_updates(carry[0], updates), state), updates

    start = params, tx.init(params) if state is None else state
    (params, state), updates = jax.lax.scan(body, start, (gradients, extra_args))
    return updates, params, state


def scan_apply_gradients(tx, params, gradients, state=None, **extra_args):
    """Scans ``apply_gradients`` over the leading axis. Returns the final params and state."""

    def body(current_state, inputs):
        return bc.apply_gradients(
            tx, inputs[0], current_state[1], current_state[0], **inputs[1]
        ), None

    start = params, tx.init(params) if state is None else state
    return jax.lax.scan(body, start, (gradients, extra_args))[0]


def compute_final_state(tx, params, gradients):
    """Returns only the final params and state, which is much faster in bfloat16."""
    return jax.jit(lambda *arguments: scan_updates(tx, *arguments)[1:])(params, gradients)


def compute_updates(tx, gradients, state=None):
    return scan_updates(tx, optax.tree.zeros_like(index_tree(gradients, 0)), gradients, state)[0]


def create_staged_adam(learning_rate=1.0, eps=1e-8, **options):
    return optax.chain(
        bc.track_moments(**options),
        bc.correct_bias(),
        bc.scale_by_moments(eps),
        optax.scale_by_learning_rate(learning_rate),
    )


class ReferenceAdam:
    """A direct implementation of Adam's equations, for one array."""

    def __init__(self):
        self.m = self.v = self.w1 = self.w2 = 0.0

    def __call__(self, g, b1=0.9, b2=0.999, eps=1e-8):
        g = np.asarray(g, np.complex128 if np.iscomplexobj(g) else np.float64)
        self.m, self.w1 = b1 * self.m + (1 - b1) * g, b1 * self.w1 + (1 - b1)
        self.v, self.w2 = b2 * self.v + (1 - b2) * abs(g) ** 2, b2 * self.w2 + (1 - b2)
        return self.m / self.w1 / (np.sqrt(self.v / self.w2) + eps)


def compute_reference_updates(gradients, **options):
    return np.stack(list(map(functools.partial(ReferenceAdam(), **options), np.asarray(gradients))))


def compute_step_errors(actual, expected):
    """Returns each step's relative error in norm."""
    actual, expected = (np.asarray(x).reshape(len(x), -1) for x in (actual, expected))
    return np.linalg.norm(actual - expected, axis=1) / np.linalg.norm(expected, axis=1)


def assert_close(actual, expected, rtol=1e-5, atol=1e-6, equal_nan=False):
    def check_leaf(a, b):
        a, b = (np.asarray(x).astype(np.complex128) for x in (a, b))
        np.testing.assert_allclose(a, b, rtol=rtol, atol=atol, equal_nan=equal_nan)

    jax.tree.map(check_leaf, actual, expected)


def assert_same_bits(actual, expected):
    def get_bits(leaf):
        if isinstance(leaf, jax.Array) and jnp.issubdtype(leaf.dtype, jax.dtypes.prng_key):
            leaf = jax.random.key_data(leaf)
        leaf = np.asarray(leaf)
        return leaf.dtype, leaf.shape, leaf.tobytes()

    assert jax.tree.structure(actual) == jax.tree.structure(expected)
    for (path, a), b in zip(
        jax.tree.leaves_with_path(actual), jax.tree.leaves(expected), strict=True
    ):
        assert get_bits(a) == get_bits(b), (path, a, b)


def get_types(tree):
    return jax.tree.map(jax.typeof, tree)


def run_python(*arguments):
    """Runs a subprocess to completion, and returns its output."""
    command = [sys.executable, *map(str, arguments)]
    done = subprocess.run(command, capture_output=True, text=True, timeout=200)
    assert done.returncode == 0, done.stderr
    return done.stdout


def create_job(value=0):
    """Returns params and an optimizer state, with ``value`` in every leaf."""
    params = create_small_tree()
    tree = params, bc.adam(1.0).init(params)
    return jax.tree.map(lambda x: jnp.full_like(x, value), tree)


def run_example(monkeypatch, example, *arguments):
    monkeypatch.setattr(sys, "argv", ["", *map(str, arguments)])
    example.main()
