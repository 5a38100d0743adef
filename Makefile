VERSION := $(shell cat .python-version)
PYTHON ?= python$(VERSION)
BIN := .venv/bin
PYTEST := $(BIN)/pytest --numprocesses 2 --dist loadfile

.PHONY: install demo test test-end-to-end test-all lint schemas stale

IS_VERSION := -c 'import sys; sys.exit(not sys.version.startswith("$(VERSION)."))' 2>/dev/null

install: .venv/.installed

# A .venv of another Python, or of one that has gone, is made again.
.venv/pyvenv.cfg: $(shell $(BIN)/python $(IS_VERSION) || echo stale)
	@$(PYTHON) $(IS_VERSION) || { echo "Python $(VERSION) is missing: get it with 'uv python install $(VERSION)' or from python.org, or give make PYTHON=PATH" >&2; exit 1; }
	$(PYTHON) -m venv --clear .venv

.venv/.installed: pyproject.toml .venv/pyvenv.cfg
	$(BIN)/pip install --quiet --editable '.[nbis,onnx,wsq,dev]'
	touch $@

demo: install
	$(BIN)/fpfactory generate manifests/demo.yaml
	@echo "Look at out/demo/preview.png"

test: install
	$(PYTEST) -m "not slow"

test-end-to-end: test
	$(PYTEST) -m slow tests/cluster/test_jobs.py tests/evaluation tests/generation tests/pipeline tests/training

test-all: test
	$(PYTEST) -m slow

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/lint-imports --no-cache
	$(BIN)/mypy

schemas: install
	$(BIN)/python -m fpfactory.cli.schemas
