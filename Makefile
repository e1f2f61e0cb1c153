# Each target first sets up its own virtual environment, in VENV.
PYTHON ?= python3
VENV ?= .venv
# The torch to install, for example TORCH='torch==2.13.0'.
TORCH ?= torch
JOBS ?= auto

BIN := $(VENV)/bin
PIP := $(BIN)/python -m pip --quiet --disable-pip-version-check

.PHONY: demo test lint clean

demo: $(VENV)/.featstore
	$(BIN)/featstore demo $(ARGS)

test: $(VENV)/.tools
	$(BIN)/python -m pytest -n $(JOBS) --maxprocesses 8 $(ARGS)

lint: $(VENV)/.tools
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache

clean:
	rm -rf build dist *.egg-info featstore/kernels/*.so $(VENV)/.featstore

$(VENV)/.torch:
	$(PYTHON) -m venv $(VENV)
	$(PIP) install '$(TORCH)'
	touch $@

$(VENV)/.featstore: $(VENV)/.torch pyproject.toml setup.py $(wildcard csrc/*)
	$(PIP) install -e .
	touch $@

# The tests compile every kernel even without a GPU. A CUDA build of torch brings its own NVRTC.
$(VENV)/.tools: $(VENV)/.featstore
	$(PIP) install -e ".[test,lint,$$($(BIN)/python -c \
		'import torch; v = torch.version.cuda; print("cu" + v.split(".")[0] if v else "nvrtc")')]"
	touch $@
