"""The decay rate of a moving average: a constant, a schedule or a half-life."""

import dataclasses
import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.typing import ArrayLike

from .._trees import checks
from .._trees.arrays import cast_array
from .._trees.paths import Leaf


@dataclasses.dataclass(frozen=True)
class HalfLife:
    """The result of ``half_life``. ``total`` is the half-life, in units of sample weight."""

    total: checks.Scalar


def half_life(n: ArrayLike) -> HalfLife:
    """A decay rate that is measured in sample weight, such as tokens, instead of steps.

        b = 2 ** (-weight / n)

    ``weight`` is the keyword argument of ``update``, and is 1 by default. Under ``accumulate`` it
    is the window's total. A call with ``weight=0`` is skipped. The average therefore spans the same
    amount of data for any batch size (Marek et al., arXiv 2507.07101).

    Args:
        n: The total sample weight after which a gradient's contribution has halved; above 0.

    Returns:
        A value for ``b1``, ``b2`` or ``decay``.

    Examples:
        >>> tx = bc.adam(0.1, b2=bc.half_life(1e7))
        >>> _, state = tx.update(jnp.ones(2), tx.init(jnp.ones(2)), weight=1e7)
        >>> print(bc.diagnostics(state)["nu_weight"])
        0.5
    """
    n = checks.require_full_precision("half_life", n)
    return HalfLife(
        checks.validate_scalar("half_life", n, "finite and above 0", lambda x: 0 < x < math.inf)
    )


type Beta = optax.ScalarOrSchedule | HalfLife


class OneMinusBeta(NamedTuple):
    """``1 - beta``. Unlike a beta near 1, it keeps its precision in float32."""

    value: checks.Scalar

    def astype(self, dtype: np.dtype) -> Leaf:
        """Returns the value in ``dtype``. A constant becomes an untraced NumPy scalar."""
        is_array = isinstance(self.value, jax.Array)
        return cast_array(self.value, dtype) if is_array else dtype.type(self.value)


def validate_beta(name: str, beta: Beta) -> Beta:
    """Validates a constant ``beta``. A schedule is validated each time it is evaluated."""
    if callable(beta) or isinstance(beta, HalfLife):
        return beta
    beta = checks.require_full_precision(name, beta)
    return checks.validate_scalar(name, beta, "in [0, 1)", lambda b: 0 <= b < 1)


def compute_one_minus_beta(
    name: str, beta: Beta, count: jax.Array, sample_weight: checks.Scalar | None = None
) -> OneMinusBeta:
    """Evaluates a validated ``beta`` after ``count`` updates."""
    if isinstance(beta, HalfLife):
        sample_weight = 1 if sample_weight is None else sample_weight
        if not isinstance(sample_weight, jax.Array) and not isinstance(beta.total, jax.Array):
            return OneMinusBeta(-math.expm1(-math.log(2) * sample_weight / beta.total))
        exponent = jnp.asarray(sample_weight, float) / jnp.asarray(beta.total, float)
        return OneMinusBeta(jnp.where(exponent >= 0, -jnp.expm1(-math.log(2) * exponent), jnp.nan))
    if callable(beta):
        value = checks.require_full_precision(name, beta(count))
        # A schedule may reach 1, which freezes the average.
        beta = checks.validate_scalar(
            f"{name}'s schedule", value, "in [0, 1]", lambda b: 0 <= b <= 1
        )
    if isinstance(beta, jax.Array):
        # A traced value cannot raise an error, so an invalid one gives NaN.
        return OneMinusBeta(jnp.where((beta >= 0) & (beta <= 1), 1 - beta.astype(float), jnp.nan))
    return OneMinusBeta(1.0 - beta)
