PYTHON ?= python3
BIN := .venv/bin
STUBS ?= .

.PHONY: install demo test test-all lint proto docs gpu-check gpu-bundle

install: .venv/.installed

.venv/.installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --constraint constraints.txt --editable '.[dev]'
	touch $@

demo: install
	$(BIN)/warmfleet demo

test: install
	$(BIN)/pytest --numprocesses 2 -m 'not slow'

test-all: test
	$(BIN)/pytest --numprocesses 2 -m slow

lint: install
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports

# It installs nothing, since a GPU machine may have no network.
gpu-check:
	$(or $(wildcard $(BIN)/python),$(PYTHON)) benchmarks/gpu/check.py $(GPU_CHECK)

gpu-bundle: install
	$(BIN)/python benchmarks/gpu/bundle/pack.py $(GPU_BUNDLE)

docs: install
	$(BIN)/python docs/write_options.py

proto: install
	PATH="$(BIN):$$PATH" $(BIN)/python -m grpc_tools.protoc -Iwarmfleet/proto=proto \
		--python_out=$(STUBS) --grpc_python_out=$(STUBS) \
		--mypy_out=quiet:$(STUBS) --mypy_grpc_out=quiet:$(STUBS) \
		$(addprefix warmfleet/,$(wildcard proto/*.proto))
