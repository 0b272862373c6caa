"""Set-up for the tests and the docstrings' examples."""

import gc
import os
import sys

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import optax_biascorr as bc


def configure(name, value):
    """For this process, and for those that tests start."""
    jax.config.update(name, value)
    os.environ[name.upper()] = str(value)


class NnxSkipper:
    """An import hook that skips whichever test or module imports ``flax.nnx``."""

    def find_spec(self, name, path, target=None):
        if name == "flax.nnx":
            pytest.skip("--skip-nnx was passed", allow_module_level=True)


def pytest_addoption(parser):
    parser.addoption("--skip-nnx", action="store_true", help="skip the tests that import flax.nnx")


def pytest_configure(config):
    if config.getoption("--skip-nnx"):
        sys.meta_path.insert(0, NnxSkipper())
    configure("jax_num_cpu_devices", 8)
    # Most of the suite's time is compiling, so processes and runs share their programs.
    configure("jax_compilation_cache_dir", str(config.rootpath / ".pytest_cache" / "programs"))
    configure("jax_persistent_cache_min_compile_time_secs", 0)
    # XLA compiles a loop over up to 1 kB as one kernel, which is much quicker. This takes in
    # the loops over small_tree too.
    os.environ.setdefault(
        "XLA_FLAGS", "--xla_backend_extra_options=xla_cpu_small_while_loop_byte_threshold=4096"
    )
    gc.set_threshold(50_000)


@pytest.fixture(autouse=True)
def _environment(request, doctest_namespace, tmp_path, monkeypatch):
    """An empty working directory and, unless a test is marked lenient, no implicit promotion."""
    doctest_namespace.update(bc=bc, jax=jax, jnp=jnp, np=np, optax=optax)
    monkeypatch.chdir(tmp_path)
    # XLA rewrites and fuses as always. Only LLVM's work on each kernel is left out.
    is_optimized = request.node.get_closest_marker("optimized") is not None
    configure("jax_disable_most_optimizations", not is_optimized)
    lenient = request.node.get_closest_marker("lenient") or isinstance(
        request.node, pytest.DoctestItem
    )
    with (
        jax.numpy_dtype_promotion("standard" if lenient else "strict"),
        jax.numpy_rank_promotion("allow" if lenient else "raise"),
    ):
        yield


@pytest.fixture(autouse=True, scope="module")
def _bounded_memory():
    """JAX keeps megabytes for each program that it has lowered."""
    yield
    jax.clear_caches()


@pytest.fixture
def x64():
    with jax.enable_x64():
        yield
