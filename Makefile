PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo test conformance stress workflows chaos fences mutants pgbouncer lint bench

demo: .venv/dev
	$(BIN)/python examples/demo.py

test: .venv/dev
	$(BIN)/pytest -n 2 --dist worksteal

# Also part of `make test`. CI=true makes a skipped test a failure.
conformance: .venv/dev
	CI=true $(BIN)/pytest -n 2 tests/conformance

# The property tests, 20 times as long and with fresh seeds.
stress: .venv/dev
	STEPWELL_STRESS=20 $(BIN)/pytest -n 2 --timeout 0 tests/property

workflows: .venv/dev
	STEPWELL_FUNCTIONS=50000 STEPWELL_ROUNDS=100000 $(BIN)/pytest -n 2 --timeout 0 \
		tests/property/test_workflows.py tests/integration/test_long_workflows.py

chaos: .venv/dev
	$(BIN)/python -m tests.chaos.storm

fences: .venv/dev
	$(BIN)/python -m tests.mutation.fences

mutants: .venv/dev
	$(BIN)/python -m tests.mutation.mutants

pgbouncer: .venv/dev
	CI=true $(BIN)/pytest -n 2 --dist worksteal tests/contract tests/integration --pgbouncer

lint: .venv/dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: .venv/bench
	$(BIN)/python -m benchmarks.compare --json .stepwell/bench.json

# One stamp file for each extra that has been installed.
.venv/dev .venv/bench: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --quiet --disable-pip-version-check --editable '.[$(@F)]'
	@touch $@

$(BIN)/pip:
	@$(PYTHON) -c 'import sys; sys.version_info >= (3, 11) or sys.exit("Stepwell needs Python 3.11 or later: try make PYTHON=python3.11")'
	$(PYTHON) -m venv .venv
