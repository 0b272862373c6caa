"""AMSGrad's running maximum of the second moment."""

import dataclasses
from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax

from .._average import storage
from .._states.schema import MAXIMUM, MaxSource, register_state
from .._trees.arrays import cast_like
from .._trees.paths import Tree
from .moments import Moments, create_stage, expect_moments


@register_state(required_fields=["nu_max"], nu_max=MAXIMUM)
class MaxState(NamedTuple):
    """State of ``track_max``, which at ``init`` cannot know if its input is bias-corrected.

    Attributes:
        nu_max: The running maximum of the second moments, as a tree like the params.
    """

    nu_max: Tree


@register_state(required_fields=["nu_max"], nu_max=MAXIMUM._replace(max_source=MaxSource.RAW))
class RawMaxState(MaxState):
    """The ``MaxState`` of ``amsgrad`` with ``bias_correction_nu=False``."""


@register_state(required_fields=["nu_max"], nu_max=MAXIMUM._replace(max_source=MaxSource.CORRECTED))
class CorrectedMaxState(MaxState):
    """The ``MaxState`` of ``amsgrad`` with ``bias_correction_nu=True``."""


def track_max() -> optax.GradientTransformationExtraArgs:
    """Replaces the second moment by its running maximum.

        nu_max <- max(nu_max, nu)

    After ``correct_bias`` this is Optax's AMSGrad; before it, PyTorch's. The maximum is stored in
    at least float32.

    Returns:
        A transformation from ``Moments`` to ``Moments``.
    """
    return create_maximum_stage(MaxState)


def create_maximum_stage(state_type: type[MaxState]) -> optax.GradientTransformationExtraArgs:
    def update(updates: Tree, state: MaxState, params: Tree = None) -> tuple[Moments, MaxState]:
        moments = expect_moments(updates, "track_max")
        maxima = jax.tree.map(jnp.maximum, state.nu_max, cast_like(moments.nu, state.nu_max))
        nu_max = moments.where_observed(maxima, state.nu_max)
        return dataclasses.replace(moments, nu=nu_max), state._replace(nu_max=nu_max)

    return create_stage(lambda params: state_type(storage.create_zeros(params, real=True)), update)
