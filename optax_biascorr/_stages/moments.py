"""``Moments``, which passes between the stages, and the helpers that all stages share."""

import dataclasses
from collections.abc import Callable, Iterable
from typing import NoReturn

import jax
import numpy as np
import optax

from .._average.betas import Beta, HalfLife
from .._average.context import UpdateContext, resolve_context
from .._average.groups import Lazy, apply_mask, select_updated
from .._trees import checks, masks
from .._trees.arrays import cast_array, format_dtype
from .._trees.paths import Leaf, Tree
from . import call_stack

_CORRECT_ORDER = """The correct order is

    optax.chain(
        bc.track_moments(),
        bc.correct_bias(),  # correct_bias(mu=False, nu=False) for uncorrected Adam
        bc.scale_by_moments(),
        optax.scale_by_learning_rate(learning_rate),
    )"""

_MISSING_SCALE_STAGE = "Moments are not updates: scale_by_moments() is missing, or comes too late."


def raise_order_error(problem: str) -> NoReturn:
    raise ValueError(f"{problem} {_CORRECT_ORDER}")


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Moments:
    """The output of ``track_moments``, and the input of a custom stage.

    Attributes:
        mu: The first moments: a tree like the params, in at least float32.
        nu: The second moments, likewise.
        mu_weight: For each leaf, the bias-correction factor of ``mu``. It broadcasts against the
            leaf, and is 1 where ``observed`` is false.
        nu_weight: The same for ``nu``.
        observed: For each leaf, the update mask: booleans that broadcast against it. Where they are
            false, a stage must keep its state and return a zero update.
        nu_rate: ``1 - b2`` at this update.
        dtypes: The gradients' dtypes, in flattening order.
        corrected: Whether ``correct_bias`` has run.
        gradient: This update's gradients, in at least float32.
        count: The number of updates before this one, for a schedule.
        direction: The result of ``scale_by_moments(hand_on=True)``, and ``None`` before that stage.
        has_weight: Whether a call with a sample weight updates the state; ``None`` if it must.
        lazy: The argument of ``track_moments``.

    Examples:
        >>> track = bc.track_moments()
        >>> moments, _ = track.update(jnp.array(2.0), track.init(jnp.array(0.0)))
        >>> print(f"{moments.mu:.3f} {moments.mu_weight:.3f}")
        0.200 0.100
    """

    mu: Tree
    nu: Tree
    mu_weight: Tree
    nu_weight: Tree
    observed: Tree
    nu_rate: Leaf
    dtypes: tuple[np.dtype, ...] = jax.tree.static()
    corrected: bool = jax.tree.static(default=False)
    gradient: Tree = None
    count: Leaf = None
    direction: Tree = None
    has_weight: Leaf = None
    lazy: Lazy = jax.tree.static(default=None)

    def to_updates(self, rule: Callable[..., jax.Array], *trees: Tree) -> Tree:
        """Returns Optax updates, computed for each leaf as ``rule(mu, nu, *leaves of trees)``.

        They have the gradients' dtypes, and are zero where ``observed`` is false.
        """
        leaves, structure = jax.tree.flatten(jax.tree.map(rule, self.mu, self.nu, *trees))
        entries = zip(leaves, jax.tree.leaves(self.observed), self.dtypes, strict=True)
        updates = [cast_array(apply_mask(mask, leaf), dtype) for leaf, mask, dtype in entries]
        return jax.tree.unflatten(structure, updates)

    def where_observed(self, new: Tree, old: Tree) -> Tree:
        """Returns ``new`` where ``observed`` is true, and ``old`` elsewhere."""
        return jax.tree.map(select_updated, self.observed, new, old)

    def __radd__(self, params: Tree) -> NoReturn:
        raise_order_error(_MISSING_SCALE_STAGE)


def expect_moments(value: Tree, stage_name: str, *, corrected: bool | None = None) -> Moments:
    """Returns the input of a stage, after checking that it is ``Moments`` without a direction."""
    if not isinstance(value, Moments) or value.direction is not None:
        raise_order_error(
            f"{stage_name} must come after track_moments, and no later than scale_by_moments."
        )
    # An Optax transformation maps its arithmetic over every field, including the boolean masks.
    if any(format_dtype(mask) != "bool" for mask in jax.tree.leaves(value.observed)[:1]):
        raise_order_error(_MISSING_SCALE_STAGE)
    if corrected and not value.corrected:
        raise_order_error(f"{stage_name} got raw moments: correct_bias() is missing before it.")
    if corrected is False and value.corrected:
        raise_order_error(f"{stage_name} got moments that are already corrected.")
    return value


def expect_updates(value: Tree, stage_name: str) -> None:
    """Checks that the input of a stage is not ``Moments``."""
    if isinstance(value, Moments):
        raise_order_error(f"{stage_name} got the moments of track_moments. {_MISSING_SCALE_STAGE}")


def resolve_ema_context(
    betas: Iterable[Beta], context: UpdateContext | None, extra_args: dict[str, Leaf]
) -> UpdateContext:
    """``resolve_context``, which also checks that a ``half_life`` gets the sample weight."""
    context = resolve_context(context, extra_args)
    if context.sample_weight is None and any(isinstance(beta, HalfLife) for beta in betas):
        checks.check_keywords(extra_args, ["weight"])
        call_stack.check_sample_weight_not_dropped()
    return context


def select_updated_params(updates: Tree, params: Tree) -> Tree:
    """Returns ``params`` with None where ``updates`` has no array, after checking the shapes."""
    reference = updates.mu if isinstance(updates, Moments) else updates
    params = masks.filter_leaves(params, reference)
    checks.check_matches_state(params, reference, "parameter")
    return params


def create_stage(
    init: optax.TransformInitFn, update: optax.TransformUpdateFn
) -> optax.GradientTransformationExtraArgs:
    """Returns a transformation that ignores the extra keyword arguments of ``update``."""
    return optax.with_extra_args_support(optax.GradientTransformation(init, update))
