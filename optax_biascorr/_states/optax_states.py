"""The schemas of Optax's states, and the properties of its wrappers."""

from collections import OrderedDict

import jax
import numpy as np
import optax

from .._trees.arrays import cast_like, get_dtype, has_low_precision_leaf
from .._trees.paths import Leaf, Path, Tree, has_same_structure
from .schema import (
    COUNT,
    DIAGNOSTIC,
    INNER,
    MAXIMUM,
    MOMENT,
    PERSISTENT,
    Field,
    Granularity,
    Role,
    StateSchema,
)

# The field in which Flax, and most training loops, keep an optimizer's state.
OPT_STATE_FIELD = "opt_state"
# The fields in which a wrapper keeps its inner state.
WRAPPER_FIELDS = ("inner_state", "inner_opt_state")

_HYPERPARAM = Field(Role.HYPERPARAM)
_ACCUMULATOR = Field(Role.WINDOW, Granularity.ELEMENT)


def _create_schema(required_fields: list[str], **fields: Field) -> StateSchema:
    return StateSchema(fields, frozenset(required_fields), is_registered=False)


SCHEMAS = [
    # Adam and AMSGrad
    _create_schema(
        ["count", "mu", "nu"],
        count=COUNT._replace(corrects=("mu", "nu")),
        mu=MOMENT,
        nu=MOMENT,
        nu_max=MAXIMUM,
    ),
    # Muon
    _create_schema(
        ["mu", "ns_coeffs"],
        count=COUNT._replace(corrects=("mu",)),
        mu=MOMENT,
        ns_coeffs=_HYPERPARAM,
    ),
    # A schedule. Next to other fields, as in optax.ema, count has another meaning.
    _create_schema(["count"], count=COUNT),
    # inject_hyperparams
    _create_schema(
        ["count", "hyperparams"],
        count=COUNT,
        hyperparams=_HYPERPARAM,
        hyperparams_states=INNER,
        inner_state=INNER,
    ),
    # MultiSteps
    _create_schema(
        ["mini_step", "gradient_step"],
        mini_step=Field(Role.POSITION),
        gradient_step=COUNT,
        inner_opt_state=INNER,
        acc_grads=_ACCUMULATOR,
        skip_state=Field(Role.WINDOW),
    ),
    # apply_if_finite
    _create_schema(
        ["notfinite_count"],
        notfinite_count=Field(Role.DIAGNOSTIC, counts_skips=True),
        last_finite=DIAGNOSTIC,
        total_notfinite=DIAGNOSTIC,
        inner_state=INNER,
    ),
    # In apply_every and reduce_on_plateau, count is a cyclic position and not an update count.
    _create_schema(["grad_acc"], count=Field(Role.POSITION), grad_acc=_ACCUMULATOR),
    _create_schema(
        ["plateau_count"], **dict.fromkeys(optax.contrib.ReduceLROnPlateauState._fields, PERSISTENT)
    ),
]

# The meaning of a field name in all other Optax states.
_FIELDS_BY_NAME = {
    **dict.fromkeys(
        ["count", "step", "step_count", "t"], PERSISTENT._replace(is_step_counter=True)
    ),
    # The gradient averages of trace, ema, Lion and AdEMAMix
    **dict.fromkeys(["trace", "ema", "mu", "m1", "m2"], MOMENT),
    # It starts at zero too, but may be bias-corrected by a count that all params share.
    "nu": Field(Role.UNKNOWN),
    # The copies of the params in schedule_free and sam
    **dict.fromkeys(["z", "cache"], Field(Role.PERSISTENT, initial_value=np.nan)),
}


def get_field(name: str) -> Field:
    """Returns the schema of the field ``name``, for a state that has no schema."""
    return _FIELDS_BY_NAME.get(name, Field(Role.UNKNOWN, initial_value=np.nan))


def is_state(node: Tree) -> bool:
    """Returns whether ``node`` follows Optax's naming convention for optimizer states."""
    has_state_name = isinstance(node, tuple) and type(node).__name__.endswith("State")
    is_train_state = hasattr(node, OPT_STATE_FIELD)
    return (has_state_name and not is_train_state) or isinstance(node, optax.contrib.SAMState)


# These derive their step size from the distance that the params have moved, which rounding changes.
DISTANCE_BASED_STATES = {
    *("DoGState", "DoWGState", "ScaleByDistanceOverGradientsState"),
    *("ProdigyState", "MechanicState", "ScaleByLBFGSState"),
}
_SQUARED_FIELDS = {
    *("nu", "v", "v_row", "n", "e_g", "sum_of_squares", "exp_avg_sq", "grad_sum_sq"),
    "weight_sum",  # The squared learning rates of schedule_free
}
_DECAY_HYPERPARAMS = {"b1", "b2", "b3", "beta", "decay", "momentum", "rho"}


def explain_insufficient_precision(name: str, value: Tree) -> str | None:
    """Returns why the Optax field ``name`` is wrong in its dtype with any rounding, if it is."""
    if name in _SQUARED_FIELDS and any(get_dtype(x) == np.float16 for x in jax.tree.leaves(value)):
        return "float16 lacks the range for squares"
    if name == "best_value" and has_low_precision_leaf(value):
        return "16 bits cannot represent a small decrease of the loss"
    if name == "hyperparams":
        decays = [value[key] for key in _DECAY_HYPERPARAMS & value.keys()]
        return "in 16 bits, a decay of 0.999 is 1" if has_low_precision_leaf(decays) else None
    return None


# These call their inner transformation inside lax.cond.
BRANCHING_WRAPPERS = (
    optax.MultiStepsState,
    optax.ApplyIfFiniteState,
    optax.ConditionallyMaskState,
    optax.ConditionallyTransformState,
)
_TRANSPARENT_WRAPPERS = (
    *(tuple, list, dict, OrderedDict, *BRANCHING_WRAPPERS),
    *(optax.MaskedState, optax.PartitionState, optax.contrib.SplitRealAndImaginaryState),
    *(optax.InjectStatefulHyperparamsState, optax.InjectHyperparamsState),
)


def is_transparent_wrapper(state: Tree) -> bool:
    """Returns whether the owner of ``state`` is known to pass its inner states on unchanged.

    Others, such as ``lookahead`` and ``sam``, may combine them with newly initialized ones.
    """
    return type(state) in _TRANSPARENT_WRAPPERS


def rejects_keywords(state: optax.OptState) -> bool:
    """Returns whether ``state`` contains ``sam``, which raises for an unknown keyword argument."""
    return contains_state(state, optax.contrib.SAMState)


def contains_state(state: optax.OptState, state_type: type | tuple[type, ...]) -> bool:
    nodes = jax.tree.leaves(state, lambda node: isinstance(node, state_type))
    return any(isinstance(node, state_type) for node in nodes)


def _is_lookahead_params(node: Tree) -> bool:
    return isinstance(node, optax.LookaheadParams)


def get_gradient_template(params: Tree, state: optax.OptState) -> Tree:
    """Returns ``params`` in the gradients' structure: for ``lookahead``, only the fast ones."""
    if not contains_state(state, optax.LookaheadState):
        return params
    return jax.tree.map(
        lambda node: node.fast if _is_lookahead_params(node) else node,
        params,
        is_leaf=_is_lookahead_params,
    )


def cast_updates(updates: Tree, gradients: Tree) -> Tree:
    """Casts ``updates`` to the dtypes of ``gradients``, if the two have the same structure."""
    return cast_like(updates, gradients) if has_same_structure(updates, gradients) else updates


def explain_incompatibility(
    state_type: type, mu: dict[Path, Leaf], nu: dict[Path, Leaf]
) -> str | None:
    """Returns why a state with ``count``, ``mu`` and ``nu`` is not Adam's, if its type shows it."""
    adam_types = optax.ScaleByAdamState, optax.ScaleByAmsgradState
    if issubclass(state_type, tuple) and not issubclass(state_type, adam_types):
        return f"it is a {state_type.__name__}"
    mu_shapes, nu_shapes = ({path: np.shape(x) for path, x in m.items()} for m in (mu, nu))
    return "its mu and nu have different shapes" if mu_shapes != nu_shapes else None
