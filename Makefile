MODEL ?= HuggingFaceTB/SmolLM2-360M-Instruct
PYTHON ?= python3
VENV ?= .venv
# Another torch build, such as https://download.pytorch.org/whl/cpu
TORCH_INDEX ?=
# More flags for `baton serve` or for pytest
ARGS ?=
# How many tests run at a time
JOBS ?= 2

BIN := $(VENV)/bin
INSTALL := $(BIN)/python -m pip install --constraint constraints.txt
# Named for the index, so that asking for another one installs torch again.
TORCH := $(VENV)/.torch-$(firstword $(shell printf %s '$(TORCH_INDEX)' | cksum))

.PHONY: serve test test-all test-triton test-images docs lint lint-web gpu-kit gpu-check

serve: $(VENV)/.installed
	@exec $(BIN)/baton serve '$(MODEL)' $(ARGS)

test: $(VENV)/.installed-dev
	$(BIN)/python -m pytest --numprocesses $(JOBS) -m 'not full' $(ARGS)

test-all: $(VENV)/.installed-dev
	$(BIN)/python -m pytest --numprocesses $(JOBS) $(ARGS)

# The Triton kernels' tests, with the oldest version that Baton allows or with another one.
TRITON ?= 3.5.0
test-triton: $(VENV)/.installed-dev
	test -d $(VENV)/triton-$(TRITON) || $(INSTALL) --no-deps --target $(VENV)/triton-$(TRITON) triton==$(TRITON)
	PYTHONPATH=$(VENV)/triton-$(TRITON) $(BIN)/python -m pytest --numprocesses $(JOBS) tests/engine/kernels \
		-k 'triton or recurrence_compile' $(ARGS)

test-images: $(VENV)/.installed-dev
	$(BIN)/python -m pytest --capture=no tests/deploy/built_images.py $(ARGS)

gpu-kit: $(VENV)/.installed-dev
	$(BIN)/python -m bench.gpu_kit $(ARGS)

# On a host that has a kit and no environment of Baton's, nothing is installed.
ifeq ($(wildcard .gpu-kit $(VENV)/.installed-dev),.gpu-kit)
gpu-check:
	$(PYTHON) -m bench.gpu_check $(ARGS)
else
gpu-check: $(VENV)/.installed-dev
	$(BIN)/python -m bench.gpu_check $(ARGS)
endif

docs: $(VENV)/.installed-docs
	$(BIN)/mkdocs build --strict $(ARGS)

lint: $(VENV)/.installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

lint-web:
	npm install --silent --no-package-lock --prefix tests/web
	tests/web/node_modules/.bin/eslint --config tests/web/eslint.config.mjs services/api/baton_api/web

$(BIN)/python:
	@# The upper bound is that of the wheels in constraints.txt. Without one, pip would try to compile numpy.
	@$(PYTHON) -c 'import sys; sys.exit(0 if (3, 11) <= sys.version_info < (3, 15) else "This needs Python 3.11 to 3.14, not %d.%d. Name one, as in: make serve PYTHON=python3.13" % sys.version_info[:2])'
	@# Without Debian's python3-venv this fails half-way, and what it leaves must not pass for done.
	$(PYTHON) -m venv $(VENV) || { rm -f $@; exit 1; }

$(TORCH): | $(BIN)/python
	$(if $(TORCH_INDEX),rm -f $(VENV)/.torch-*)
	$(if $(TORCH_INDEX),$(BIN)/python -m pip uninstall --quiet --yes torch)
	$(if $(TORCH_INDEX),$(BIN)/python -m pip install --index-url '$(TORCH_INDEX)' $$(grep '^torch==' constraints.txt))
	@touch $@

$(VENV)/.installed: pyproject.toml constraints.txt $(TORCH)
	$(INSTALL) --editable .
	@touch $@

$(VENV)/.installed-dev: pyproject.toml constraints.txt $(TORCH)
	$(INSTALL) --editable '.[dev]'
	@touch $@ $(VENV)/.installed

$(VENV)/.installed-docs: pyproject.toml constraints.txt $(TORCH)
	$(INSTALL) --editable '.[docs]'
	@touch $@ $(VENV)/.installed
