# ENV_TOOL: micromamba, mamba, conda or venv; by default the first of them that is installed.
# TORCH:    what pip installs for torch on the venv path, such as torch==2.13.0.
# ARGS:     passed on, as in: make run ARGS="01 --quick"
ENV ?= .venv
BIN := $(ENV)/bin
READY := $(ENV)/.ready

.PHONY: run lab test test-lib lint refresh peers env

run: $(READY)
	@$(BIN)/python -m nbutils run $(ARGS)

lab: $(READY)
	@$(BIN)/python -m nbutils lab $(ARGS)

test: $(READY)
	$(BIN)/python -m pytest $(ARGS)

test-lib: $(READY)
	$(BIN)/python -m pytest -m "not notebook" $(ARGS)

lint: $(READY)
	$(BIN)/python -m ruff check .
	$(BIN)/python -m ruff format --check .
	$(BIN)/python -m mypy

# Rewrites the outputs saved in notebooks/ and outputs/reference/, and the figures in the docs.
refresh: peers
	$(BIN)/python scripts/refresh.py $(ARGS)

peers: $(READY)
	$(BIN)/python -m pip install --quiet --editable ".[peers]"
	@# Without its dependencies: it needs none of them here, and torchvision would replace torch.
	$(BIN)/python -m pip install --quiet --no-deps batchbald_redux toma

env: $(READY)

$(READY): environment.yml pyproject.toml
	@ENV_TOOL="$(ENV_TOOL)" TORCH="$(TORCH)" sh scripts/build-env.sh "$(ENV)"
	@echo "Compiling the kernels"
	@$(BIN)/python -c "from nbutils.streaming._kernels import load_all; load_all()"
	@touch $@
