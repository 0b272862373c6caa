PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin

PYTEST := -m pytest -n logical --maxprocesses 4 --dist worksteal

.PHONY: example pretrain finetune compare docs test test-latest-jax lint notebooks benchmark \
	benchmark-tools precision chart peers h100

example: $(VENV)/.examples
	$(BIN)/python examples/train_text.py $(ARGS)

pretrain: $(VENV)/.examples
	$(BIN)/python examples/pretrain.py $(ARGS)

finetune: $(VENV)/.finetune
	$(BIN)/python examples/finetune.py $(ARGS)

compare: $(VENV)/.finetune
	$(BIN)/python examples/compare.py $(ARGS)

docs: $(VENV)/.docs
	$(BIN)/mkdocs build $(ARGS)

test: $(VENV)/.test
	$(BIN)/python $(PYTEST) $(ARGS)

# It has its own environment, without the upper bound on jax that flax.nnx needs.
test-latest-jax:
	$(MAKE) VENV="$(VENV)-latest-jax" "$(VENV)-latest-jax/.test-latest-jax"
	$(VENV)-latest-jax/bin/python $(PYTEST) --skip-nnx --ignore tests/test_examples.py $(ARGS)

lint: $(VENV)/.dev
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy

# ARGS=--inplace stores the new outputs.
notebooks: $(VENV)/.notebooks
	PATH="$$(cd $(BIN) && pwd):$$PATH" jupyter execute $(ARGS) notebooks/*.ipynb

# With these, glibc keeps the memory that is freed. Otherwise page faults slow Optax's temporaries.
benchmark: $(VENV)/.flax
	MALLOC_MMAP_MAX_=0 MALLOC_TRIM_THRESHOLD_=20000000000 MALLOC_ARENA_MAX=1 \
	$(BIN)/python benchmarks/run.py $(ARGS)

benchmark-tools: $(VENV)/.flax
	$(BIN)/python benchmarks/tools.py $(ARGS)

precision: $(VENV)/.examples
	$(BIN)/python benchmarks/precision.py

chart: $(VENV)/.plot
	$(BIN)/python benchmarks/chart.py

peers: $(VENV)/.peers
	$(BIN)/python benchmarks/peers.py

# Needs Linux, but no GPU. It has its own environment, since the plugin makes JAX look for one.
h100:
	$(MAKE) VENV="$(VENV)-h100" "$(VENV)-h100/.h100"
	$(VENV)-h100/bin/python benchmarks/h100.py $(ARGS)

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

# A stamp for each extra that is installed.
$(VENV)/.%: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --editable ".[$*]"
	touch $@
