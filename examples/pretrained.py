"""Reading and writing a Llama-architecture checkpoint in the format of Hugging Face."""

import contextlib
import json
import shutil
from collections.abc import Iterator
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import tokenizers
from huggingface_hub import snapshot_download
from huggingface_hub.errors import HFValidationError
from llama import Decoder, RopeScaling
from safetensors import SafetensorError, safe_open
from safetensors.numpy import save_file

SINGLE_FILE, INDEX_FILE, SHARD_BYTES = (
    "model.safetensors",
    "model.safetensors.index.json",
    4 * 10**9,
)
# An export has copies of these.
AUXILIARY_FILES = [
    *("tokenizer.json", "tokenizer_config.json", "tokenizer.model", "special_tokens_map.json"),
    *("generation_config.json", "chat_template.jinja"),
]
SUPPORTED_SETTINGS = {
    "architectures": ["LlamaForCausalLM"],
    "hidden_act": "silu",
    "attention_bias": False,
    "mlp_bias": False,
    "partial_rotary_factor": 1,
    "rope_interleaved": False,
    "quantization_config": None,
}
TENSOR_NAMES = {
    "embedding": "model.embed_tokens.weight",
    "norm": "model.norm.weight",
    "head": "lm_head.weight",
    "attention_norm": "model.layers.{}.input_layernorm.weight",
    "query": "model.layers.{}.self_attn.q_proj.weight",
    "key": "model.layers.{}.self_attn.k_proj.weight",
    "value": "model.layers.{}.self_attn.v_proj.weight",
    "out": "model.layers.{}.self_attn.o_proj.weight",
    "mlp_norm": "model.layers.{}.post_attention_layernorm.weight",
    "gate": "model.layers.{}.mlp.gate_proj.weight",
    "up": "model.layers.{}.mlp.up_proj.weight",
    "down": "model.layers.{}.mlp.down_proj.weight",
}


class PretrainedModel:
    """A checkpoint whose configuration and tensor shapes have been checked.

    Args:
        source: A directory, or a name on Hugging Face, which is downloaded.

    Raises:
        ValueError: If it is not a Llama, or its tensors do not match its configuration.
        OSError: If a file is missing.
    """

    def __init__(self, source: str) -> None:
        # The weights are not downloaded for an unsupported architecture.
        self.directory = _download_files(source, ["config.json", INDEX_FILE, *AUXILIARY_FILES])
        self.config = _read_json(self.directory / "config.json")
        self.decoder = _parse_config(self.config, source)
        file_names = _list_weight_files(self.directory)
        self.directory = _download_files(source, file_names)
        self.weight_paths = [self.directory / name for name in file_names]
        self._tensor_paths = self._check_tensors()

    def _check_tensors(self) -> dict[str, Path]:
        """Returns the file of each tensor."""
        paths, shapes = {}, {}
        for path in self.weight_paths:
            with _open_tensors(path) as file:
                shapes |= {name: tuple(file.get_slice(name).get_shape()) for name in file.keys()}  # noqa: SIM118
                paths |= dict.fromkeys(file.keys(), path)
        expected_shapes = {
            name: leaf.shape if index is None else leaf.shape[:0:-1]
            for name, (leaf, index) in _name_tensors(self.decoder.get_shapes(jnp.float32)).items()
        }
        for name in sorted(shapes.keys() | expected_shapes.keys()):
            is_derived = name.endswith(".inv_freq") or (
                name == TENSOR_NAMES["head"] and self.decoder.is_tied
            )
            if shapes.get(name) != expected_shapes.get(name) and not is_derived:
                raise ValueError(
                    f"The tensor {name} in {self.directory} has the shape {shapes.get(name)}, but "
                    f"its config.json implies {expected_shapes.get(name)}."
                )
        return paths

    def load_params(self, dtype: type) -> dict:
        """Returns the params on the device. The host holds one leaf at a time."""

        def load_leaf(key_path: jax.tree_util.KeyPath, shape: jax.ShapeDtypeStruct) -> jax.Array:
            leaf, template = np.empty(shape.shape, dtype), TENSOR_NAMES[key_path[-1].key]
            for index, target in enumerate(
                [x.T for x in leaf] if key_path[0].key == "layers" else [leaf]
            ):
                with _open_tensors(self._tensor_paths[name := template.format(index)]) as file:
                    target[...] = file.get_tensor(name)
            return jax.device_put(leaf).block_until_ready()

        return jax.tree.map_with_path(load_leaf, self.decoder.get_shapes(dtype))

    def load_tokenizer(self) -> "tokenizers.CompiledTokenizer":
        saved = (self.directory / "tokenizer.json").read_text("utf-8")
        loaded = tokenizers.Tokenizer.from_str(saved)
        loaded.truncation = loaded.padding = None  # The file has those of whichever run saved it.
        compiled = loaded.compile()
        if (token_count := compiled.get_vocab_size()) > self.decoder.vocabulary_size:
            raise ValueError(
                f"The tokenizer in {self.directory} has {token_count} tokens, but its model has "
                f"{self.decoder.vocabulary_size}."
            )
        return compiled

    def export_params(self, params: dict, output_directory: Path) -> None:
        """Writes this model with ``params``, for Transformers. It replaces an earlier export."""
        output_directory.mkdir(parents=True, exist_ok=True)
        for path in [output_directory / INDEX_FILE, *output_directory.glob("model*.safetensors")]:
            path.unlink(missing_ok=True)
        for name in AUXILIARY_FILES:
            if (self.directory / name).exists():
                shutil.copyfile(self.directory / name, output_directory / name)
        dtype_name = params["embedding"].dtype.name
        config = self.config | {"dtype": dtype_name, "torch_dtype": dtype_name}
        (output_directory / "config.json").write_text(json.dumps(config, indent=2), "utf-8")
        _write_tensors(params, output_directory)


def _download_files(source: str, patterns: list[str]) -> Path:
    if (directory := Path(source).expanduser()).is_dir():
        return directory
    try:
        return Path(snapshot_download(source, allow_patterns=patterns))
    except HFValidationError:
        raise ValueError(f"{source} is neither a directory nor a Hugging Face name.") from None


def _read_json(path: Path) -> dict:
    try:
        return json.loads(path.read_text("utf-8-sig"))
    except ValueError as error:
        raise ValueError(f"{path} is not valid JSON: {error}") from None


def _parse_config(config: dict, source: str) -> Decoder:
    # Transformers 5 moved rope_theta and rope_scaling into rope_parameters.
    rope = config.get("rope_scaling") or config.get("rope_parameters") or {}
    settings = {name: value for name, value in (config | rope).items() if value is not None}
    if (model_type := config.get("model_type")) != "llama":
        raise ValueError(f"{source} has model_type={model_type!r}, but only 'llama' is supported.")
    for name, supported in SUPPORTED_SETTINGS.items():
        if settings.get(name, supported) != supported:
            raise ValueError(
                f"{source} has {name}={settings[name]!r}, but only {supported!r} is supported."
            )
    if (rope_type := rope.get("rope_type", rope.get("type", "default"))) not in (
        "default",
        "llama3",
    ):
        raise ValueError(
            f"{source} has rope_type={rope_type!r}, but only 'default' and 'llama3' are supported."
        )
    try:
        head_count = settings["num_attention_heads"]
        return Decoder(
            width=settings["hidden_size"],
            layer_count=settings["num_hidden_layers"],
            hidden_width=settings["intermediate_size"],
            head_count=head_count,
            key_head_count=settings.get("num_key_value_heads", head_count),
            head_width=settings.get("head_dim", settings["hidden_size"] // head_count),
            vocabulary_size=settings["vocab_size"],
            is_tied=settings.get("tie_word_embeddings", False),
            norm_epsilon=settings.get("rms_norm_eps", 1e-6),
            rope_theta=settings.get("rope_theta", 10_000),
            rope_scaling=RopeScaling(*(rope[name] for name in RopeScaling._fields))
            if rope_type == "llama3"
            else None,
        )
    except KeyError as error:
        raise ValueError(f"The config.json of {source} lacks {error}.") from None


def _list_weight_files(directory: Path) -> list[str]:
    if (directory / SINGLE_FILE).exists() or not (directory / INDEX_FILE).exists():
        return [SINGLE_FILE]
    return sorted(set(_read_json(directory / INDEX_FILE)["weight_map"].values()))


@contextlib.contextmanager
def _open_tensors(path: Path) -> Iterator[safe_open]:
    try:
        with safe_open(path, "numpy") as file:
            yield file
    except SafetensorError as error:
        raise ValueError(f"{path} is not a valid safetensors file: {error}") from None


def _name_tensors(params: dict) -> dict[str, tuple[jax.Array, int | None]]:
    """Returns the leaf of each tensor in a checkpoint, and its layer index if it has one.

    A layer's tensor is the transpose of its slice of the leaf.
    """
    shared = {TENSOR_NAMES[key]: (leaf, None) for key, leaf in params.items() if key != "layers"}
    return shared | {
        TENSOR_NAMES[key].format(index): (leaf, index)
        for key, leaf in params["layers"].items()
        for index in range(leaf.shape[0])
    }


def _write_tensors(params: dict, directory: Path) -> None:
    """Writes one shard at a time, and the index of several shards last."""
    shards, byte_count = {}, 0
    for name, (leaf, index) in _name_tensors(params).items():
        shards.setdefault(byte_count // SHARD_BYTES, {})[name] = leaf, index
        byte_count += leaf.nbytes if index is None else leaf.nbytes // len(leaf)
    weight_map = {}
    for number, shard in enumerate(shards.values(), 1):
        file_name = (
            f"model-{number:05}-of-{len(shards):05}.safetensors" if len(shards) > 1 else SINGLE_FILE
        )
        tensors = {
            name: np.ascontiguousarray(leaf if index is None else leaf[index].T)
            for name, (leaf, index) in shard.items()
        }
        save_file(tensors, directory / file_name, metadata={"format": "pt"})
        weight_map |= dict.fromkeys(shard, file_name)
    if len(shards) > 1:
        index_data = {"metadata": {"total_size": byte_count}, "weight_map": weight_map}
        (directory / INDEX_FILE).write_text(json.dumps(index_data, indent=2), "utf-8")
