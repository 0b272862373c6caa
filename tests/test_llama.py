"""The examples' decoder and its checkpoints, against those that Transformers has recorded."""

import dataclasses
import json
import shutil
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from data.make_llama_fixture import DIRECTORY, MODELS, TOKENS
from helpers import assert_close, assert_same_bits, sample_normal
from llama import Decoder

safetensors_numpy = pytest.importorskip("safetensors.numpy")
pretrained = pytest.importorskip("pretrained")
pytestmark = pytest.mark.lenient


def load_float32(directory):
    model = pretrained.PretrainedModel(str(directory))
    return dataclasses.replace(model.decoder, compute_dtype=jnp.float32), model.load_params(
        jnp.float32
    )


def copy_with_config(change, name="sharded"):
    path = Path(shutil.copytree(DIRECTORY / name, "my model"), "config.json")
    path.write_text(json.dumps(json.loads(path.read_text("utf-8")) | change), "utf-8")
    return "my model"


def read_tensors(directory):
    files = map(safetensors_numpy.load_file, directory.glob("*.safetensors"))
    return {name: tensor for file in files for name, tensor in file.items()}


@pytest.mark.parametrize("name", MODELS)
def test_the_logits_and_the_loss_match_transformers(name):
    decoder, params = load_float32(DIRECTORY / name)
    logits = np.load(DIRECTORY / name / "logits.npy")
    assert_close(jax.jit(decoder.compute_logits)(params, TOKENS), logits, atol=1e-5)
    losses = optax.softmax_cross_entropy_with_integer_labels(logits[:, :-1], TOKENS[:, 1:])
    assert_close(jax.jit(decoder.compute_loss)(params, TOKENS), losses.mean())


def test_rope_settings_in_the_format_of_transformers_4():
    scaling = dict(MODELS["sharded"][2]["rope_parameters"])
    change = {
        "rope_theta": scaling.pop("rope_theta"),
        "rope_scaling": scaling,
        "rope_parameters": None,
    }
    assert load_float32(copy_with_config(change))[0] == load_float32(DIRECTORY / "sharded")[0]


@pytest.mark.parametrize("name", MODELS)
def test_an_export_has_the_tensors_that_transformers_saved(name, monkeypatch):
    model, directory = pretrained.PretrainedModel(str(DIRECTORY / name)), Path("my export")
    for shard_bytes in (5000, 10**9, 12_000):  # Each export replaces the previous one.
        monkeypatch.setattr(pretrained, "SHARD_BYTES", shard_bytes)
        model.export_params(model.load_params(MODELS[name][0]), directory)
        assert_same_bits(read_tensors(directory), read_tensors(DIRECTORY / name))
        exported = pretrained.PretrainedModel(str(directory))
        assert exported.weight_paths == sorted(directory.glob("*.safetensors"))
        assert (len(exported.weight_paths) > 1) == (shard_bytes < 10**9)
        assert exported.config.items() >= model.config.items()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"model_type": "gpt2"}, "model_type='gpt2', but only 'llama'"),
        ({"architectures": ["LlamaForSequenceClassification"]}, "has architectures="),
        ({"attention_bias": True}, "has attention_bias=True"),
        ({"rope_scaling": {"type": "yarn"}}, "has rope_type='yarn'"),
        ({"quantization_config": {"bits": 4}}, "has quantization_config="),
        ({"hidden_size": None}, "lacks 'hidden_size'"),
        ({"num_hidden_layers": 1}, r"model\.layers\.1\..* implies None"),
        ({"num_key_value_heads": 4}, r"k_proj.* \(16, 16\), but .* implies \(32, 16\)"),
    ],
)
def test_an_unsupported_or_inconsistent_checkpoint_raises(change, message):
    with pytest.raises(ValueError, match=message):
        pretrained.PretrainedModel(copy_with_config(change))


@pytest.mark.parametrize("is_tied", [False, True])
def test_bfloat16_gradients_are_accurate_on_zipf_tokens(is_tied):
    decoder = Decoder(16, 1, 16, 2, 1, 8, 509, is_tied, compute_dtype=jnp.float32)
    params = jax.tree.map(
        lambda x: sample_normal(*x.shape, dtype=x.dtype) / 4, decoder.get_shapes(jnp.bfloat16)
    )
    rows = np.random.default_rng(0).zipf(1.2, (64, 65)) % 509

    def compute_plain_loss(params):
        logits = decoder.compute_logits(params, rows[:, :-1])
        return optax.softmax_cross_entropy_with_integer_labels(logits, rows[:, 1:]).mean()

    expected = jax.jit(jax.grad(compute_plain_loss))(optax.tree.cast(params, jnp.float32))
    actual = jax.jit(jax.grad(decoder.compute_loss))(params, rows)
    for a, b in zip(jax.tree.leaves(actual), jax.tree.leaves(expected), strict=True):
        assert np.linalg.norm(np.float32(a) - b) < 0.003 * np.linalg.norm(b)


def test_the_gradient_never_holds_the_logits_of_the_batch():
    decoder, rows = Decoder(8, 1, 8, 1, 1, 8, 2**15), np.zeros((32, 17), np.int32)
    compiled = (
        jax.jit(jax.grad(decoder.compute_loss))
        .lower(decoder.get_shapes(jnp.bfloat16), rows)
        .compile()
    )
    assert compiled.memory_analysis().temp_size_in_bytes < 0.5 * 4 * 2**15 * 32 * 16
