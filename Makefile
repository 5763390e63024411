PYTHON ?= python3
VENV ?= .venv
MODEL ?= HuggingFaceTB/SmolLM2-135M-Instruct
PORT ?= 3000
BIN := $(VENV)/bin
PIP := $(BIN)/pip install --quiet --constraint constraints.txt
# By file, since a file's tests share their servers.
PARALLEL ?= --numprocesses auto --maxprocesses 4 --dist loadfile
# A GPU host may have no network, so these targets install nothing.
GPU_PYTHON ?= $(if $(wildcard $(BIN)/python),$(BIN)/python,$(PYTHON))

.PHONY: serve install dev clients oracles test test-all test-gpu bench-gpu lint format proto

serve: install
	$(BIN)/tgi-py serve --model-id $(MODEL) --hostname 127.0.0.1 --port $(PORT) $(FLAGS)

install: $(VENV)/.installed
dev: $(VENV)/.dev
clients: .tools/clients/.installed
oracles: $(VENV)/oracles/.installed

$(BIN)/pip:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.installed: pyproject.toml constraints.txt | $(BIN)/pip
	@echo "Installing tgi-py in $(VENV); with torch, that can take a few minutes."
	$(PIP) --editable .
	@touch $@

$(VENV)/.dev: pyproject.toml constraints.txt | $(BIN)/pip
	$(PIP) --editable '.[dev]'
	@touch $@ $(VENV)/.installed

.tools/clients/.installed: tests/api/old-clients.txt
	$(PYTHON) -m venv .tools/clients
	.tools/clients/bin/pip install --quiet --requirement $<
	@touch $@

$(VENV)/oracles/.installed: tests/weights/oracles.txt | $(BIN)/pip
	$(BIN)/pip install --quiet --no-deps --no-compile --upgrade --target $(@D) --requirement $<
	@touch $@

test: dev clients oracles
	$(BIN)/python -m pytest $(PARALLEL) -m 'not slow' $(FLAGS)

test-all: dev clients oracles
	$(BIN)/python -m pytest $(PARALLEL) $(FLAGS)

test-gpu:
	$(GPU_PYTHON) -m pytest -n 8 -m gpu tests/kernels $(FLAGS)

bench-gpu:
	$(GPU_PYTHON) -m bench.gpu $(FLAGS)

lint: dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

format: dev
	$(BIN)/ruff check --fix .
	$(BIN)/ruff format .

# An old generator, in an environment of its own, so that the stubs load on protobuf 5.29.
proto:
	$(PYTHON) -m venv .tools/proto
	.tools/proto/bin/pip install --quiet grpcio-tools==1.71.0 mypy-protobuf==3.6.0 grpclib
	PATH="$(CURDIR)/.tools/proto/bin:$$PATH" python -m grpc_tools.protoc -Itgi_py/wire=proto \
		--python_out=. --mypy_out=. --grpclib_python_out=. \
		$(patsubst proto/%,tgi_py/wire/%,$(wildcard proto/*.proto))
