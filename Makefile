PYTHON ?= python3
BIN := .venv/bin
PYTEST := $(BIN)/pytest --numprocesses 2 --dist loadgroup
DEPLOYMENT := tests/browser tests/deployment tests/release

.PHONY: run test test-deployment bytecode lint golden

run: .venv/installed
	exec $(BIN)/tuneyard up $(ARGS)

test: bytecode
	$(PYTEST) $(addprefix --ignore=,$(DEPLOYMENT)) $(ARGS)

test-deployment: bytecode
	$(PYTEST) $(DEPLOYMENT) $(ARGS)

# The tests start many interpreters, which load twice as fast from bytecode.
bytecode: .venv/installed-dev
	$(BIN)/python -m compileall -q compiler tasks tuneyard webapp

golden: .venv/installed-dev
	$(BIN)/python -m tests.golden.renew

lint: .venv/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/lint-imports --no-logo
	$(BIN)/mypy

.venv/installed: requirements.txt pyproject.toml
	@$(PYTHON) -c 'import sys; sys.version_info >= (3, 11) or sys.exit("Tuneyard needs Python 3.11 or later: make PYTHON=python3.11")'
	test -x $(BIN)/pip || $(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --requirement requirements.txt --editable .
	touch $@

.venv/installed-dev: .venv/installed requirements-dev.txt
	$(BIN)/pip install --quiet --requirement requirements-dev.txt
	touch $@
