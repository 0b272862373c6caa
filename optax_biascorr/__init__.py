"""Adam for JAX as separate Optax stages, with exact bias correction."""

# Importing Orbax is slow, so it is deferred to the first use of Checkpointer.
__lazy_modules__ = ["optax_biascorr._checkpoints.checkpointer"]

import importlib.metadata

from ._average.betas import half_life
from ._checkpoints.checkpointer import Checkpointer
from ._checkpoints.errors import DamageError
from ._gradient.fuse_update import fuse_update
from ._gradient.value_and_grad import value_and_grad
from ._optimizers import adam, adamw, amsgrad, muon, nadam, nadamw, radam, scale_by_adam
from ._stages.average_params import average_params, averaged_params
from ._stages.maximum import track_max
from ._stages.mean import track_mean
from ._stages.moments import Moments
from ._stages.rectify import scale_by_rectified_moments
from ._stages.round import round_stochastically
from ._stages.scale import correct_bias, decay_weights, scale_by_moments
from ._stages.stateful import stateful_stage
from ._stages.track import MomentsState, track_moments
from ._step.apply import apply_gradients
from ._tools.diagnostics import diagnostics, step_count
from ._tools.from_torch import from_torch
from ._tools.reindex import reindex
from ._tools.reset import reset
from ._tools.transfer import transfer
from ._wrappers.accumulate import accumulate
from ._wrappers.guard import guard
from ._wrappers.layers import map_layers

try:
    __version__ = importlib.metadata.version("optax-biascorr")
except importlib.metadata.PackageNotFoundError:  # A source tree that is not installed
    __version__ = "0+unknown"

__all__ = [
    "Checkpointer",
    "DamageError",
    "Moments",
    "MomentsState",
    "accumulate",
    "adam",
    "adamw",
    "amsgrad",
    "apply_gradients",
    "average_params",
    "averaged_params",
    "correct_bias",
    "decay_weights",
    "diagnostics",
    "from_torch",
    "fuse_update",
    "guard",
    "half_life",
    "map_layers",
    "muon",
    "nadam",
    "nadamw",
    "radam",
    "reindex",
    "reset",
    "round_stochastically",
    "scale_by_adam",
    "scale_by_moments",
    "scale_by_rectified_moments",
    "stateful_stage",
    "step_count",
    "track_max",
    "track_mean",
    "track_moments",
    "transfer",
    "value_and_grad",
]
