PYTHON ?= python3
BIN := .venv/bin
EXTRAS := demo,prometheus,opentelemetry,rabbitmq,kafka,reload,uvloop

.PHONY: demo test test-slow matrix chaos lint bench clean

demo: .venv/demo
	$(BIN)/sqla-queue demo

test: .venv/dev
	$(BIN)/pytest -n 4 --dist worksteal

test-slow: .venv/dev
	$(BIN)/pytest -m slow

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
