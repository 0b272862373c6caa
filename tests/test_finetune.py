"""End-to-end runs of the fine-tuning example, on a tiny model."""

import shutil
from pathlib import Path

import jax.numpy as jnp
import pytest
from data.make_llama_fixture import DIRECTORY
from helpers import assert_same_bits, run_example

import optax_biascorr as bc

tokenizers = pytest.importorskip("tokenizers", minversion="1")
finetune = pytest.importorskip("finetune")
pytestmark = pytest.mark.lenient


def copy_model(name):
    shutil.copytree(DIRECTORY / "tied", name)
    shutil.copy(DIRECTORY / "tokenizer.json", name)
    return name


@pytest.fixture
def run_finetune(monkeypatch):
    def run_training(model, out, *arguments):
        options = "--model", model, "--out", out, "--length", 16, "--learning-rate", 0.01
        run_example(monkeypatch, finetune, *options, *arguments)
        return bc.Checkpointer(f"{out}/checkpoints").restore(None)

    return run_training


def test_a_tokenizer_that_was_saved_with_a_length_encodes_the_whole_text():
    path = f"{copy_model('model')}/tokenizer.json"
    saved = tokenizers.Tokenizer.from_file(path)
    saved.truncation, saved.padding = tokenizers.Truncation(8), tokenizers.Padding(length=8)
    saved.save(path)
    tokenizer = finetune.PretrainedModel("model").load_tokenizer()
    assert [len(tokenizer.encode("a" * n).ids) for n in (3, 20)] == [3, 20]


def test_finetuning_resumes_with_offloading_and_exports_its_params(run_finetune, capsys):
    text = finetune.read_python_manual().decode()[:5000]
    Path("unix.txt").write_text(text, "utf-8", newline="\n")
    Path("windows.txt").write_text(text, "utf-8-sig", newline="\r\n")
    run_finetune(copy_model("model"), "my run", "unix.txt", "--steps", 2)
    resumed = run_finetune(copy_model("moved"), "my run", "windows.txt", "--steps", 5, "--offload")
    output = capsys.readouterr().out
    assert "Resuming at step 2." in output and "A step needs" in output
    assert Path("my run/sample.txt").read_text("utf-8") and Path("my run/loss.png").exists()
    assert_same_bits(resumed.tree, run_finetune("model", "unbroken", "unix.txt", "--steps", 5).tree)
    assert resumed.extra["losses"][-1][1] < resumed.extra["losses"][0][1] - 0.1

    exported = finetune.PretrainedModel("my run/export")
    assert_same_bits(exported.load_params(jnp.bfloat16), resumed.tree["params"])
    assert exported.config["dtype"] == "bfloat16"
    with pytest.raises(SystemExit, match="another text, length or model"):
        run_finetune("unbroken/export", "my run", "unix.txt", "--steps", 6)


def test_finetuning_reports_invalid_input_before_it_trains(run_finetune, capsys):
    def capture_error(model, *arguments, out="run"):
        with pytest.raises(SystemExit):
            run_finetune(model, out, *arguments)
        return capsys.readouterr().err

    assert "--length is 300, but model reads 256" in capture_error(
        copy_model("model"), "--length", 300
    )
    assert "--batch-size must be above 0" in capture_error("model", "--batch-size", 0)
    Path(copy_model("truncated"), "model.safetensors").write_bytes(b"version https")
    assert "is not a valid safetensors file" in capture_error("truncated")
    Path("truncated/model.safetensors").unlink()
    assert "model.safetensors" in capture_error("truncated")
    assert "./my modle is neither a directory nor" in capture_error("./my modle")
    assert "would overwrite" in capture_error(copy_model("old/export"), out="old")
    Path("book.txt").write_text("café", "latin-1")
    assert "book.txt is not UTF-8" in capture_error("model", "book.txt")
    Path("note.txt").write_text("short", "utf-8")
    assert "has 5 tokens, but --length 16 needs" in capture_error("model", "note.txt")
    assert "File exists: 'book.txt'" in capture_error("model", out="book.txt")
    assert not Path("run").exists()
