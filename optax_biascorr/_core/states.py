"""The state classes, under the module path that pickles from release 0.1.0 refer to."""

from .._stages.maximum import MaxState as MaxState
from .._stages.rectify import RectifyState as RectifyState
from .._stages.round import RoundingState as RoundingState
from .._stages.track import MomentsState as MomentsState
from .._wrappers.accumulate import AccumulateState as AccumulateState
from .._wrappers.guard import GuardState as GuardState
