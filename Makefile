PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
READY := $(VENV)/.installed
# The quick tier. `make test-all` adds the slow tests.
MARKS ?= not slow

.PHONY: demo test test-all lint wheel-check benchmark docs

demo: $(READY)
	$(BIN)/fedjax-lib run

test: $(READY)
	$(BIN)/pytest -n auto --maxprocesses 4 --dist loadgroup -m "$(MARKS)"

test-all:
	$(MAKE) test MARKS=

# mypy and import-linter do not follow the mapping of algorithms/ and datasets/, so they get a copy laid out as installed.
lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	rm -rf build/staged && mkdir -p build/staged
	cp -R fedjax_lib pyproject.toml build/staged && cp -R algorithms datasets build/staged/fedjax_lib
	cd build/staged && $(abspath $(BIN))/mypy --cache-dir ../mypy -p fedjax_lib && $(abspath $(BIN))/lint-imports --no-cache

wheel-check: $(READY)
	PYTHON=$(abspath $(BIN))/python .ci/check-wheel

benchmark: $(READY)
	$(BIN)/python benchmarks/speed.py

docs: $(READY)
	$(BIN)/python -P docs/catalogue.py > docs/methods.md

$(READY): pyproject.toml
	$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "Python 3.11 or later is needed: make PYTHON=python3.12 ...")'
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet --editable ".[dev]"
	touch $@
