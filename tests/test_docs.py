"""The manual's code blocks run, and the package has the documented layers."""

import ast
import re

import jax.numpy as jnp
import numpy as np
import optax
import pytest
from helpers import (
    ROOT,
    ReferenceAdam,
    assert_close,
    assert_same_bits,
    compute_updates,
    sample_normal,
)

import optax_biascorr as bc
from optax_biascorr._checkpoints.cli import main

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def extract_code_blocks(page, language):
    return re.findall(
        rf"^```{language}\n(.*?)^```", page.read_text("utf-8"), re.DOTALL | re.MULTILINE
    )


@pytest.mark.lenient
@pytest.mark.parametrize(
    "page", [p for p in PAGES if extract_code_blocks(p, "python")], ids=lambda p: p.name
)
def test_code_blocks_run(page, capsys):
    exec(compile("\n".join(extract_code_blocks(page, "python")), str(page), "exec"), {})
    for block in extract_code_blocks(page, "console"):
        command, _, output = block.partition("\n")
        capsys.readouterr()
        assert main(command.split()[2:]) == 0
        assert capsys.readouterr().out == output


@pytest.mark.parametrize("dtype", [jnp.float32, jnp.bfloat16])
def test_adam_equals_the_chain_in_the_readme(dtype):
    exec("\n".join(extract_code_blocks(ROOT / "README.md", "python")), names := {})

    def run_training(tx):
        params = sample_normal(64, dtype=dtype)
        state = tx.init(params)
        for gradient in sample_normal(5, 64, dtype=dtype):
            params, state = bc.apply_gradients(tx, gradient, state, params)
        return params, state

    assert_same_bits(run_training(names["tx"]), run_training(bc.adam(1e-3)))


def test_link_targets_exist():
    for page in PAGES:
        for target in re.findall(r"\]\((?!http)([^)#]+)", page.read_text("utf-8")):
            assert (page.parent / target).exists(), (page, target)


def test_the_reference_has_every_public_name():
    listed = re.findall(
        r"^::: optax_biascorr\.(\w+)$", (ROOT / "docs" / "api.md").read_text("utf-8"), re.M
    )
    assert sorted(listed) == sorted(bc.__all__)


def test_layers_import_only_earlier_layers():
    table = (ROOT / "docs" / "architecture.md").read_text("utf-8")
    layers = re.findall(r"^\| `(_\w+)` \|", table, re.MULTILINE)
    for path in ROOT.glob("optax_biascorr/**/*.py"):
        module_parts = path.relative_to(ROOT / "optax_biascorr").with_suffix("").parts
        for node in ast.walk(ast.parse(path.read_text("utf-8"))):
            if (
                isinstance(node, ast.ImportFrom)
                and node.level == len(module_parts)
                and module_parts[0] in layers
            ):
                assert node.module.split(".")[0] in layers[: layers.index(module_parts[0])], path


@pytest.mark.lenient
class TestOptimizersFromTheManual:
    @pytest.fixture(scope="class")
    @classmethod
    def manual(cls):
        exec("\n".join(extract_code_blocks(ROOT / "docs" / "stages.md", "python")), names := {})
        return names

    @pytest.mark.parametrize(
        ("name", "baseline"), [("ademamix", optax.contrib.ademamix), ("adamax", optax.adamax)]
    )
    def test_custom_stages_match_optax_also_with_lazy_rows(self, manual, name, baseline):
        gradients = sample_normal(300, 2, 8).at[:100, 1].set(0)
        tx = bc.guard(manual[name](0.1, lazy="row"))
        candidate = compute_updates(tx, gradients.at[0].set(np.nan))
        assert_close(candidate[1:, 0], compute_updates(baseline(0.1), gradients[1:, 0]), rtol=5e-5)
        assert_close(
            candidate[100:, 1], compute_updates(baseline(0.1), gradients[100:, 1]), rtol=5e-5
        )

    def test_lion_matches_optax(self, manual):
        baseline = compute_updates(optax.lion(0.1, weight_decay=0), sample_normal(100, 8))
        assert_close(compute_updates(manual["lion"](0.1), sample_normal(100, 8)), baseline)

    def test_dp_adam_bc_matches_its_equation(self, manual):
        gradients, adam, expected = (
            sample_normal(50, 16) * np.linspace(0.1, 3, 16),
            ReferenceAdam(),
            [],
        )
        for gradient in gradients:
            adam(gradient)
            expected.append(-adam.m / adam.w1 / np.sqrt(np.maximum(adam.v / adam.w2 - 0.25, 0.01)))
        tx = manual["dp_adam_bc"](1.0, noise_variance=0.25, floor=0.01)
        assert_close(compute_updates(tx, gradients), np.stack(expected), rtol=1e-4)
