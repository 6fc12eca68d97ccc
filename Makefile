PYTHON ?= python3
BIN := .venv/bin
EXTRAS := demo,prometheus,opentelemetry,rabbitmq,kafka,reload,uvloop
SUITES := drain enqueue session transaction latency claim snapshot memory load ladder workloads drivers startup
FAULTS := tests/chaos tests/doctor tests/faults tests/maintenance tests/model tests/plain_sql
TOOLS := $(addprefix tests/,application cli dashboard demo events examples migration monitoring testing test_docs.py)
BROWSER_TESTS := tests/dashboard/browser
RESULTS ?= perf/results

.PHONY: demo test test-tools test-browser test-faults test-slow test-release test-citus matrix chaos lint bench bench-all $(SUITES:%=bench-%) bench-publish clean
.NOTPARALLEL:

demo: .venv/demo
	$(BIN)/sqla-queue demo

test: .venv/dev
	$(BIN)/pytest -n 4 --dist worksteal $(FAULTS:%=--ignore=%) $(TOOLS:%=--ignore=%)

test-tools: .venv/dev
	$(BIN)/pytest -n 4 --dist worksteal $(TOOLS) --ignore=$(BROWSER_TESTS)

test-browser: .venv/dev .venv/geckodriver
	PATH="$$PATH:$(CURDIR)/.venv/geckodriver/bin" $(BIN)/pytest -n 3 --dist worksteal $(BROWSER_TESTS)

test-faults: .venv/dev
	$(BIN)/pytest -n 4 --dist worksteal $(FAULTS)

test-slow: .venv/dev
	$(BIN)/pytest -m slow

test-release: .venv/dev
	$(BIN)/pytest -n 2 tests/release

test-citus: .venv/dev
	CITUS='$(CITUS)' $(BIN)/python -m tests.citus $(ARGS)

matrix: .venv/dev
	$(BIN)/python -m tests.matrix -n 4 --dist worksteal $(ARGS)

chaos: .venv/dev
	$(BIN)/python -m tests.chaos $(ARGS)

lint: .venv/dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: .venv/perf
	$(BIN)/python -m perf $(ARGS)

bench-all: $(SUITES:%=bench-%) bench-publish

bench-drain bench-enqueue: OPTIONS := --system all
bench-memory: OPTIONS := --runs 1

$(SUITES:%=bench-%): bench-%: .venv/perf
	mkdir -p $(RESULTS)
	$(BIN)/python -m perf $* $(OPTIONS) --json $(RESULTS)/$*.json $(ARGS)

bench-publish: .venv/perf
	$(BIN)/python -m perf.publish $(RESULTS)/*.json > $(RESULTS)/tables.md

clean:
	rm -rf .venv

$(BIN)/uv:
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet uv

.venv/demo: pyproject.toml | $(BIN)/uv
	$(BIN)/uv pip install --quiet --compile-bytecode --python $(BIN)/python --editable '.[demo]'
	touch $@

.venv/dev .venv/perf: pyproject.toml | $(BIN)/uv
	$(BIN)/uv pip install --quiet --compile-bytecode --python $(BIN)/python --editable '.[$(EXTRAS)]' --group $(@F)
	touch $@

# Debian has no geckodriver, so it comes from conda-forge.
.venv/geckodriver: | .venv/dev
	$(BIN)/python -P sqla_queue/testing/postgres/_download.py geckodriver $@.new $@.downloads
	rm -r $@.downloads
	mv $@.new $@
