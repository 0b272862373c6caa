"""Records tiny random Llamas as Transformers saves them, and the logits that it computes.

It needs PyTorch and Transformers. It also checks that Transformers loads an export, and compares
the logits of the real SmolLM2.
"""

import dataclasses
import shutil
import sys
import tempfile
from pathlib import Path

import numpy as np

DIRECTORY = Path(__file__).with_name("tiny_llama")
TOKENS = np.arange(24).reshape(2, 12) * 37 % 256
LLAMA_3_ROPE = {
    "rope_type": "llama3",
    "rope_theta": 100.0,
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 32,
}
# Each has a dtype, the size of a shard, and its settings.
MODELS = {
    "sharded": (
        "bfloat16",
        "12KB",
        {
            "vocab_size": 259,
            "num_key_value_heads": 2,
            "head_dim": 8,
            "rope_parameters": LLAMA_3_ROPE,
        },
    ),
    "tied": ("float32", "1MB", {"vocab_size": 256, "tie_word_embeddings": True}),
}

if __name__ == "__main__":
    import jax.numpy as jnp
    import torch
    import transformers

    sys.path.append(str(Path(__file__).parents[2] / "examples"))
    import pretrained

    def compute_logits(source):
        model = transformers.AutoModelForCausalLM.from_pretrained(source, dtype=torch.float32)
        return model.requires_grad_(False)(torch.tensor(TOKENS)).logits.numpy()

    torch.manual_seed(0)
    sizes = {
        "hidden_size": 16,
        "intermediate_size": 24,
        "num_hidden_layers": 2,
        "num_attention_heads": 4,
    }
    for name, (dtype, shard_size, settings) in MODELS.items():
        config = transformers.LlamaConfig(**sizes, **settings, max_position_embeddings=256)
        model = transformers.LlamaForCausalLM(config).requires_grad_(False)
        for param in model.parameters():
            param.normal_(std=0.5)
        shutil.rmtree(DIRECTORY / name, ignore_errors=True)
        model.to(getattr(torch, dtype)).save_pretrained(DIRECTORY / name, max_shard_size=shard_size)
        (DIRECTORY / name / "generation_config.json").unlink()
        np.save(DIRECTORY / name / "logits.npy", compute_logits(DIRECTORY / name))

    for source in [*(str(DIRECTORY / name) for name in MODELS), "HuggingFaceTB/SmolLM2-135M"]:
        model, expected = pretrained.PretrainedModel(source), compute_logits(source)
        decoder = dataclasses.replace(model.decoder, compute_dtype=jnp.float32)
        logits = decoder.compute_logits(model.load_params(jnp.float32), TOKENS)
        print(f"{source}: the logits differ by at most {abs(logits - expected).max():.1e}")
        params = model.load_params(model.config.get("dtype", "bfloat16"))
        for pretrained.SHARD_BYTES in (10**10, params["embedding"].nbytes):
            with tempfile.TemporaryDirectory() as directory:
                model.export_params(params, Path(directory))
                np.testing.assert_array_equal(compute_logits(directory), expected)
