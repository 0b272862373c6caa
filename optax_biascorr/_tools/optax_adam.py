"""Optax's Adam state: the hyperparameters that it does not record, and a consistency check."""

import jax.numpy as jnp
import numpy as np

from .._states.nodes import StateNode
from .._states.schema import MaxSource
from .._trees import checks
from .._trees.paths import Leaf, Path, Tree, flatten_to_dict, format_paths, get_prefix_entry

_MAX_CHECKED_COUNT = 2**20  # A larger leaf is sampled. Another optimizer differs in most elements.


class SourceHyperparams:
    """The arguments of ``transfer`` that give what a state does not record.

    ``b1`` and ``b2`` are each a number, or a prefix tree of numbers.
    """

    def __init__(
        self, b1: Tree = None, b2: Tree = None, bias_correction_nu: bool | None = None
    ) -> None:
        self._betas = {"b1": flatten_to_dict(b1), "b2": flatten_to_dict(b2)}
        self._bias_correction_nu = bias_correction_nu

    def get_max_source(
        self, node: StateNode, moment_state: StateNode, field_name: str
    ) -> MaxSource | None:
        """Returns which moments a field is the maximum of, or None if it is not a maximum."""
        if (max_source := node.get_field(field_name).max_source) is not MaxSource.UNRECORDED:
            return max_source
        chain_keys = [
            path[-1]
            for path in (moment_state.path, node.path)
            if path and path[:-1] == node.path[:-1]
        ]
        if all(map(str.isdigit, chain_keys)) and np.diff([*map(int, chain_keys)]).tolist() == [1]:
            return MaxSource.RAW  # No stage in between could have corrected the moments.
        if self._bias_correction_nu is None:
            # Optax's default is to correct them.
            return MaxSource.UNRECORDED if node.schema.is_registered else MaxSource.CORRECTED
        return MaxSource.CORRECTED if self._bias_correction_nu else MaxSource.RAW

    def get_beta(self, name: str, param_path: Path) -> float | None:
        if not (entries := self._betas[name]):
            return None
        beta = get_prefix_entry(entries, param_path, name)
        return float(checks.validate_scalar(name, beta, "in [0, 1)", lambda b: 0 <= b < 1))

    def require_betas(self, param_path: Path, moment_state: StateNode) -> list[float]:
        """Returns one beta for each moment of an Optax state."""
        names = ["b1", "b2"][: len(moment_state.moment_names)]
        betas = {name: self.get_beta(name, param_path) for name in names}
        if missing_names := [name for name, beta in betas.items() if beta is None]:
            raise ValueError(
                f"{missing_names[0]} is None, but Optax's Adam and Muon states do not record their "
                "betas. Pass them: transfer(source, like, b1=0.9, b2=0.999). Muon's beta is b1."
            )
        return [beta for beta in betas.values() if beta is not None]


def compute_correction_factors(count: Leaf, betas: Leaf) -> np.ndarray:
    """Returns ``1 - beta**count`` for each of ``betas``, along a new last axis."""
    return 1 - np.asarray(betas, np.float64) ** np.asarray(count)[..., None]


def check_adam_moments(
    path: Path, mu: Leaf, nu: Leaf, count: np.ndarray, betas: list[float]
) -> None:
    """Raises for moments that Adam cannot produce from any gradients, after ``count`` steps."""
    (b1, b2), underflow_limit = betas, 1e3 * float(jnp.finfo(nu.dtype).smallest_normal)
    if b2 == 0 or not np.size(mu):
        return
    # An odd stride samples every column of the usual sizes.
    stride, count = (np.size(mu) // _MAX_CHECKED_COUNT) | 1, count.reshape(-1, 1)
    samples = (np.asarray(x).reshape(len(count), -1)[:, ::stride] for x in (mu, nu))
    mu_squared, nu = (np.abs(x).astype(np.float64) for x in samples)
    mu_squared **= 2
    # By the Cauchy-Schwarz inequality, |mu|**2 <= max_ratio * nu, with equality after one update.
    quotient = min(b1**2 / b2, 1e6) + 1e-12
    with np.errstate(over="ignore"):
        max_ratio = (1 - b1) ** 2 / (1 - b2) * (1 - quotient**count) / (1 - quotient)
    is_impossible = (
        (mu_squared > 1.5 * max_ratio * (nu + underflow_limit) + 1e-30)
        | (
            (count == 1)
            & (nu > underflow_limit)
            & (abs(mu_squared - max_ratio * nu) > 0.1 * max_ratio * nu)
        )
        | ((count == 0) & (nu != 0))
    )
    # Without any gradient, Yogi and Adamax keep nu at these values. A few of Adam's may match too.
    untrained_nu = nu[mu_squared < 1.01e-12]
    match_count = np.isin(untrained_nu, np.array([1e-6, 1e-8], np.float32)).sum()
    if match_count > untrained_nu.size / 2 or np.any(is_impossible & np.isfinite(nu)):
        raise ValueError(
            f"The moments of source at {format_paths(path)} cannot be those of Adam with b1={b1} "
            f"and b2={b2}. Check the betas. The state of Adamax, AdaBelief, ADOPT or Yogi has the "
            "same fields with another meaning, and cannot be transferred: use a new state."
        )
