"""Errors for an Optax transformation that encloses one of ours and would make it silently wrong.

A transformation cannot see what encloses it through its arguments, so this module reads the local
variables of Optax's frames. It only raises errors, and never changes a result. Each check has a
test that fails if Optax renames what it reads.
"""

import contextlib
import inspect
from collections.abc import Iterator, Mapping, Sequence
from types import FrameType
from typing import Any

import jax
import optax

from .._states.schema import is_registered
from .._trees.arrays import is_low_precision
from .._trees.paths import Tree, flatten_to_dict, format_paths, replace_leaves

# These rescale their inner optimizer's updates, or add them to another copy of the params.
_RESCALING_WRAPPERS = {"lookahead", "schedule_free", "mechanize"}
_ROUNDING_REMEDY = "Take the step with bc.apply_gradients, or a class from optax_biascorr.flax"


def _iterate_frames() -> Iterator[tuple[str, FrameType]]:
    """Yields the callers in Optax and in this package, innermost first, by top-level name."""
    frame = inspect.currentframe()
    while frame is not None and frame.f_code is not _find_changed_paths.__code__:
        if frame.f_globals.get("__name__", "").startswith(("optax.", "optax_biascorr.")):
            yield frame.f_code.co_qualname.partition(".")[0], frame
        frame = frame.f_back


def check_rounding_is_final(params: Tree) -> None:
    """Raises if a caller changes the updates that were rounded for the low-precision ``params``."""
    problem = None
    for name, frame in _iterate_frames():
        if name in _RESCALING_WRAPPERS:
            problem = f"optax's {name} rescales them"
            if name != "lookahead":  # A later rounding would not reach its copy of the params.
                break
        elif name in ("chain", "named_chain") and "new_state" in frame.f_locals:
            later_stages = _get_later_stages(frame.f_locals)
            states = [state for _, state in later_stages]
            if any(map(_is_rounding_state, jax.tree.leaves(states, _is_rounding_state))):
                return  # That stage rounds again, and checks the stages after it.
            if later_stages and (
                paths := _find_changed_paths(later_stages, frame.f_locals, params)
            ):
                problem = f"a later stage of optax.{name} changes those of {format_paths(*paths)}"
    if problem is not None:
        raise ValueError(
            f"The updates of low-precision params are rounded stochastically, but {problem}, so "
            f"small updates would be lost. {_ROUNDING_REMEDY}. If an optax.chain changes them, you "
            "can also end it with bc.round_stochastically()."
        )


def _is_rounding_state(node: Tree) -> bool:
    return is_registered(node) and hasattr(node, "rounding_counter")


def _get_later_stages(chain_locals: Mapping[str, Any]) -> list[tuple[Any, optax.OptState]]:
    """Returns the update function and the state of each stage after the one that is running."""
    state = chain_locals["state"]
    if "update_fns" in chain_locals:
        stages = list(zip(chain_locals["update_fns"], state, strict=True))
    else:
        stages = [(tx.update, state[name]) for name, tx in chain_locals["transforms"]]
    return stages[len(chain_locals["new_state"]) + 1 :]


def _find_changed_paths(
    stages: Sequence[tuple[Any, optax.OptState]], chain_locals: Mapping[str, Any], params: Tree
) -> list[tuple[str, ...]]:
    """Returns the rounded leaves whose updates ``stages`` neither pass on nor set to a constant."""
    chain_params = chain_locals["params"]
    candidates = {
        path: leaf for path, leaf in flatten_to_dict(chain_params).items() if is_low_precision(leaf)
    }
    # A wrapper in between, such as optax.flatten, may have changed the paths.
    rounded = {
        path: candidates[path] for path in flatten_to_dict(params) if path in candidates
    } or candidates
    changed_paths = list(rounded)

    def trace_stages(inputs: Tree) -> None:
        updates = replace_leaves(chain_params, inputs)
        for update, state in stages:
            updates, _ = update(updates, state, chain_params, **chain_locals["extra_args"])
        outputs = flatten_to_dict(updates)
        # Under vmap, an array that does not depend on the inputs has another type of tracer.
        changed_paths[:] = [
            path
            for path, leaf in inputs.items()
            if outputs[path] is not leaf and type(outputs[path]) is type(leaf)
        ]

    batched = {path: jax.ShapeDtypeStruct((1, *x.shape), x.dtype) for path, x in rounded.items()}
    # A stage that cannot be traced, such as a Python schedule, counts as changing every update.
    with contextlib.suppress(Exception):
        jax.eval_shape(jax.vmap(trace_stages), batched)
    return changed_paths


def check_not_in_unguarded_multi_steps() -> None:
    """Raises inside an ``optax.MultiSteps`` whose accumulator would stay NaN behind ``guard``."""
    for name, frame in _iterate_frames():
        if name == "MultiSteps":
            should_skip = frame.f_locals["self"]._should_skip_update_fn
            if getattr(should_skip, "__qualname__", "").startswith("MultiSteps.__init__"):
                raise ValueError(
                    "guard is inside an optax.MultiSteps with should_skip_update_fn=None. One NaN "
                    "microbatch would stay in its accumulator, and guard would skip every later "
                    "update. Use bc.accumulate(bc.guard(...), every) instead, or pass "
                    "should_skip_update_fn=optax.skip_not_finite to MultiSteps."
                )


def check_sample_weight_not_dropped() -> None:
    """Raises if a caller has a sample weight, for a ``half_life`` that has received none."""
    for _, frame in _iterate_frames():
        context = frame.f_locals.get("context")
        if (
            "weight" in frame.f_locals.get("extra_args", ())
            or getattr(context, "sample_weight", None) is not None
        ):
            raise ValueError(
                "half_life needs the sample weight from weight= or accumulate, but a wrapper in "
                "between, such as optax.lookahead or optax.contrib.sam, drops it. Use a constant "
                "beta there, or put accumulate directly around the optimizer."
            )
