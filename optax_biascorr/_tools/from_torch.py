"""Converting a PyTorch optimizer state, without importing PyTorch."""

import sys
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple, Self

import jax.numpy as jnp
import numpy as np

from .._average.storage import ScaledLeaf
from .._stages.rectify import RectifyState
from .._states import nodes
from .._states.schema import MaxSource
from .._trees.arrays import is_low_precision
from .._trees.paths import Leaf, Path, Tree, flatten_to_dict, format_list, format_paths
from . import optax_adam
from .param_moments import ParamMoments, split_last_axis
from .write_moments import warn_about_paths, write_moments

type Converter = Callable[[dict[str, np.ndarray]], Tree]

_NAME_ORDER_HINT = (
    "Check that names= is in the optimizer's order, group after group, and not the model's. "
    "Hugging Face's Trainer has two groups: first the decayed parameters, then the others."
)
_FIELD_NAMES = {"exp_avg": "mu", "exp_avg_sq": "nu", "max_exp_avg_sq": "nu_max"}


class TorchParamState(NamedTuple):
    """The PyTorch state of one param.

    Attributes:
        tensors: Its moments, under this package's field names.
        step_and_betas: Its step count, b1 and b2.
        is_radam: Whether it belongs to RAdam.
    """

    tensors: dict[str, Leaf]
    step_and_betas: tuple[int, float, float]
    is_radam: bool


def from_torch(
    state_dict: Mapping[str, Any],
    like: Tree,
    convert: Converter,
    *,
    names: Iterable[str] | None = None,
) -> Tree:
    """Copies the state of ``torch.optim.Adam`` or ``AdamW`` into a state of this package.

    The state of ``RAdam`` needs ``radam``. Params without state in PyTorch, such as frozen ones,
    start from zero moments, and so does whatever ``convert`` fills with zeros. If there are any, or
    if step counts differ, create ``like`` with ``lazy``. Schedules continue from the largest count.

    Args:
        state_dict: The optimizer's ``state_dict()``, or what ``get_optimizer_state_dict`` of
            ``torch.distributed.checkpoint`` returns. With DTensors, every rank must make this call.
        like: ``new_tx.init(params)``.
        convert: The function that turns ``{parameter name: NumPy array}`` into the params tree.
            It is applied to each moment, which is thus transposed and reshaped like its param. It
            may rearrange values, but not change them.
        names: The parameters' names in the *optimizer's* order, group after group. Not needed
            if the optimizer was given ``model.named_parameters()``, or the state is by name.

    Returns:
        A state with the structure, dtypes and shardings of ``like``.

    Examples:
        >>> entry = {"step": 3, "exp_avg": np.ones((4, 2)), "exp_avg_sq": np.ones((4, 2))}
        >>> group = {"params": [0], "param_names": ["fc.weight"], "betas": (0.9, 0.999)}
        >>> state = bc.from_torch(
        ...     {"state": {0: entry}, "param_groups": [group]},
        ...     like=bc.adam(1e-3).init({"kernel": jnp.zeros((2, 4))}),
        ...     convert=lambda arrays: {"kernel": arrays["fc.weight"].T},
        ... )
        >>> print(bc.step_count(state))
        3
    """
    param_states = _parse_state_dict(state_dict, names)
    try:
        return _convert_param_states(param_states, like, convert)
    except ValueError as error:
        if names is None or len(state_dict["param_groups"]) < 2:
            raise
        raise ValueError(f"{error} {_NAME_ORDER_HINT}") from error


def _convert_param_states(
    param_states: dict[str, TorchParamState], like: Tree, convert: Converter
) -> Tree:
    target_nodes = nodes.find_states(like)
    is_radam = any(state.is_radam for state in param_states.values())
    if is_radam and not any(node.is_instance(RectifyState) for node in target_nodes):
        raise ValueError(
            "state_dict is the state of RAdam, and like is not: create it with bc.radam."
        )
    stages = nodes.pair_with_moment_states(target_nodes)
    target_paths = {path for _, moment_state in stages for path in moment_state.param_leaves}
    fields = {
        field: _convert_field(
            convert, {name: x.tensors.get(field) for name, x in param_states.items()}
        )
        for field in _FIELD_NAMES.values()
    }
    moments: dict[Path, ParamMoments] = {}
    for path, (steps, b1, b2) in _convert_steps_and_betas(convert, param_states).items():
        values = {field: leaves[path] for field, leaves in fields.items() if path in leaves}
        factors = optax_adam.compute_correction_factors(steps, np.stack([b1, b2], axis=-1))
        per_group = split_last_axis(("mu", "nu"), factors)
        max_source = MaxSource.RAW if "nu_max" in values else None
        for real_path, per_element in _split_complex(path, values, target_paths).items():
            moments[real_path] = ParamMoments(
                steps.max(),
                {name: ScaledLeaf(x) for name, x in per_element.items()},
                per_group,
                b2[..., None],
                max_source,
            )
    return write_moments(moments, like, optax_adam.SourceHyperparams(), {})


def _split_complex(
    path: Path, values: dict[str, np.ndarray], target_paths: set[Path]
) -> dict[Path, dict[str, np.ndarray]]:
    """Returns ``values`` by path: for a complex param, as ``split_real_and_imaginary`` has them."""
    if not np.iscomplexobj(values["mu"]):
        return {path: values}
    if path in target_paths:
        raise ValueError(
            f"The parameter at {format_paths(path)} is complex. PyTorch trains its two parts as "
            "separate real numbers, and this Adam as one, with steps of 0.707 times the size. "
            "Create like with optax.contrib.split_real_and_imaginary(tx), which matches PyTorch."
        )
    return {
        (*path, key): {field: get_part(value) for field, value in values.items()}
        for key, get_part in {"real": np.real, "imaginary": np.imag}.items()
    }


def _parse_state_dict(
    state_dict: Mapping[str, Any], names: Iterable[str] | None
) -> dict[str, TorchParamState]:
    """Returns the state of each param that has one, by name."""
    if not {"state", "param_groups"} <= state_dict.keys():
        raise ValueError(
            "state_dict must be an optimizer's state_dict(), got the keys "
            f"{format_list(map(str, state_dict))}."
        )
    groups, states = state_dict["param_groups"], state_dict["state"]
    keys_and_groups = [(key, group) for group in groups for key in group["params"]]
    return {
        name: _parse_param_state(name, states[key], group)
        for name, (key, group) in zip(_resolve_names(groups, names), keys_and_groups, strict=True)
        if states.get(key)
    }


def _resolve_names(groups: list[dict[str, Any]], names: Iterable[str] | None) -> list[str]:
    keys = [key for group in groups for key in group["params"]]
    has_string_keys = all(isinstance(key, str) for key in keys)  # From torch.distributed.checkpoint
    recorded_names = (
        keys if has_string_keys else [x for group in groups for x in group.get("param_names", [])]
    )
    names = recorded_names if names is None else list(names)
    if names != recorded_names and (has_string_keys or set(names) == set(recorded_names)):
        raise ValueError(
            f"names is {format_list(names)}, but the optimizer recorded "
            f"{format_list(recorded_names)}. Omit names."
        )
    if not len(keys) == len(names) == len(set(names)):
        raise ValueError(
            f"state_dict has {len(keys)} parameters, and there are {len(set(names))} distinct "
            f"names. {_NAME_ORDER_HINT}"
        )
    return names


def _parse_param_state(name: str, state: dict[str, Leaf], group: dict[str, Any]) -> TorchParamState:
    has_adam_fields = state.keys() - {"max_exp_avg_sq"} == {"step", "exp_avg", "exp_avg_sq"}
    # These have the same fields: SparseAdam, which has no weight_decay, LAMB, and uncorrected Adam.
    is_other_optimizer = (
        ("maximize" in group and "weight_decay" not in group)
        or {"trust_clip", "grad_averaging"} & group.keys()
        or not group.get("correct_bias", True)
    )
    if not has_adam_fields or is_other_optimizer or len(group.get("betas", ())) != 2:
        raise ValueError(
            f"The state of {name!r} is not Adam's: it has {format_list(state)}, and its group has "
            f"{format_list(group)}. Only Adam, AdamW and RAdam are supported."
        )
    if group.get("maximize"):
        raise ValueError(
            f"{name!r} was trained with maximize=True, so its moments are of the negated gradient. "
            'Minimize the negated objective, and confirm that by setting group["maximize"] = False.'
        )
    b1, b2 = map(float, group["betas"])
    return TorchParamState(
        {
            field: state[torch_field]
            for torch_field, field in _FIELD_NAMES.items()
            if torch_field in state
        },
        (int(state["step"]), b1, b2),
        is_radam="decoupled_weight_decay" in group and "amsgrad" not in group,
    )


def _convert_to_numpy(name: str, tensor: Leaf) -> np.ndarray:
    if isinstance(tensor, np.ndarray):
        return tensor
    tensor = (tensor.full_tensor() if hasattr(tensor, "full_tensor") else tensor).detach().cpu()
    try:
        if str(tensor.dtype) == "torch.bfloat16":  # PyTorch has no NumPy form of it.
            return tensor.view(sys.modules["torch"].int16).numpy().view(jnp.bfloat16)
        return tensor.numpy()
    except (RuntimeError, TypeError) as error:
        raise ValueError(
            f"The state of {name!r} is a {type(tensor).__name__}, which has no NumPy form. For "
            "torchao's quantized state, first replace each moment by moment.dequantize()."
        ) from error


def _convert_field(convert: Converter, tensors: Mapping[str, Leaf]) -> dict[Path, Leaf]:
    """Converts one field of the state, from tensors by name to arrays by param path."""
    tensors = {name: tensor for name, tensor in tensors.items() if tensor is not None}
    leaves = _call_converter(
        convert, {name: _convert_to_numpy(name, x) for name, x in tensors.items()}
    )
    source_dtypes = {str(tensor.dtype).removeprefix("torch.") for tensor in tensors.values()}
    for path, leaf in leaves.items():
        if is_low_precision(leaf) and str(leaf.dtype) not in source_dtypes:
            raise ValueError(
                f"convert casts {format_paths(path)} to {leaf.dtype}, which would lose the "
                "precision of the moments. Remove the cast: like determines their dtype."
            )
    return leaves


def _convert_steps_and_betas(
    convert: Converter, param_states: dict[str, TorchParamState]
) -> dict[Path, np.ndarray]:
    """Returns the step, b1 and b2 of each element, and warns if ``convert`` drops elements.

    It passes indices into a table through ``convert``. What that fills with zeros has step 0.
    """
    table = [(0, 0.0, 0.0), *sorted({state.step_and_betas for state in param_states.values()})]
    index_arrays = {}
    for name, state in param_states.items():
        index: Leaf = np.float32(table.index(state.step_and_betas))
        if "complex" in str(state.tensors["mu"].dtype):
            index = np.complex64(index + index * 1j)
        index_arrays[name] = np.broadcast_to(index, state.tensors["mu"].shape)
    results, converted_count = {}, 0
    for path, leaf in _call_converter(convert, index_arrays).items():
        indices = np.asarray(leaf).real.astype(np.float32)
        converted_count += int(np.count_nonzero(indices))
        for axis in range(indices.ndim):
            if (indices == (first_slice := indices.take([0], axis))).all():
                indices = first_slice
        if not np.isin(indices, range(len(table))).all():
            raise ValueError(
                f"convert computes {format_paths(path)} by arithmetic. It may only rearrange "
                "values."
            )
        if indices.any():
            results[path] = np.moveaxis(np.array(table)[indices.astype(int)], -1, 0)
    total_count = sum(array.size for array in index_arrays.values())
    if (dropped_count := total_count - converted_count) > 0:
        warn_about_paths(
            f"convert dropped {dropped_count} of {total_count} moments, and kept those of",
            [*results],
        )
    return results


def _call_converter(convert: Converter, arrays: dict[str, np.ndarray]) -> dict[Path, Leaf]:
    """Returns the leaves of ``convert(arrays)``, without those that need a missing array."""
    if not arrays:
        return {}
    recording_dict = _MissingKeyRecorder(arrays)
    try:
        leaves = flatten_to_dict(convert(recording_dict))
    except Exception as error:
        if recording_dict.missing_names:
            error.add_note(
                f"state_dict has no state for {format_list(recording_dict.missing_names)}, which "
                "convert reads. Let convert omit names that are not in the dict, or use zeros."
            )
        raise
    return {
        path: x for path, x in leaves.items() if not isinstance(x, _MissingArray) and np.size(x)
    }


class _MissingArray:
    """A placeholder for the moments of a frozen param, which NumPy's reshaping passes through."""

    def _return_self(self, *args: Any, **kwargs: Any) -> Self:
        return self

    T = mT = property(_return_self)
    reshape = transpose = swapaxes = squeeze = astype = copy = ravel = flatten = _return_self
    __getitem__ = _return_self

    def __array_function__(self, function: Any, types: Any, *args: Any) -> Self:
        if np.ndarray in types:
            raise TypeError(f"{function.__name__} cannot combine a missing array with others.")
        return self

    def __iter__(self) -> Any:
        raise TypeError("convert cannot split a missing array.")

    def __array__(self, dtype: Any = None, copy: Any = None) -> np.ndarray:
        return np.zeros(0, dtype or np.float32)


class _MissingKeyRecorder(dict[str, Any]):
    """A dict that returns a ``_MissingArray`` for a missing key, and records that key."""

    def __init__(self, arrays: dict[str, np.ndarray]) -> None:
        super().__init__(arrays)
        self.missing_names: list[str] = []

    def __missing__(self, name: str) -> _MissingArray:
        self.missing_names.append(name)
        return _MissingArray()
