PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin

.PHONY: demo test faults interop engines engines-all lint versions bench proto reference install

demo: install
	$(BIN)/rollbook demo

test: install
	$(BIN)/pytest -q -n 4

faults: install
	$(BIN)/pytest -q -n 4 -m 'slow and not interop'

interop: install
	$(BIN)/pytest -q -n 3 -m interop

engines: install
	$(BIN)/python -m tests.engines -q -n 2 --dist loadgroup -k 'test_contract or test_ollama'

engines-all: install
	$(BIN)/python -m tests.engines -q -n 2 --dist loadgroup

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	PYTHONPATH=build/tree $(BIN)/lint-imports

CORE_TESTS := $(addprefix tests/test_,$(addsuffix .py,config disk_cache join pool ranks register routing serve shares sidecar sync telemetry watch))

versions: install
	$(BIN)/python -m tests.rig.versions $(CORE_TESTS)

bench: install
	$(BIN)/python -m bench $(ONLY)

# This version's output loads on protobuf 5, 6 and 7.
PROTOC := $(BIN)/uv tool run --quiet --from grpcio-tools==1.71.2 python -m grpc_tools.protoc

proto: install
	mkdir -p build/proto
	$(PROTOC) -Iproto --python_out=build/proto --pyi_out=build/proto proto/rollbook/*/*.proto
	cp build/proto/rollbook/etcd/* discovery/etcd/
	cp build/proto/rollbook/v1/* watchers/wire/
	cp build/proto/rollbook/xds/* watchers/outputs/xds/

reference: install
	$(BIN)/python -m tests.rig.reference

install: $(VENV)/installed build/tree

$(VENV)/installed: pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet uv
	$(BIN)/uv pip install --quiet --compile-bytecode --python $(BIN)/python --editable '.[dev]'
	touch $@

# The folders under their installed names, for mypy and IDEs.
build/tree:
	mkdir -p $@/rollbook
	ln -s ../../../cli ../../../discovery ../../../watchers $@/rollbook/
