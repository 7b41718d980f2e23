PYTHON ?= python3
BIN := .venv/bin
INSTALLED := .venv/.installed
# Only tests/gpu is written for a GPU, which would otherwise be every case's default device.
NO_GPU := env CUDA_VISIBLE_DEVICES=
# Each worker starts several processes with torch in them, so more than a few exhaust memory.
PYTEST := $(NO_GPU) $(BIN)/pytest -n auto --maxprocesses 4 --dist loadfile

.PHONY: demo test test-cluster test-gpu test-all slurm lint bytecode

$(INSTALLED): pyproject.toml constraints.txt
	test -x $(BIN)/pip || $(PYTHON) -m venv .venv
	$(BIN)/pip install -c constraints.txt -e ".[dev,diffusers,graphs,slurm,torchao]"
	touch $@

demo: bytecode
	PATH="$(CURDIR)/$(BIN):$$PATH" examples/demo.sh

# Where PYTHONDONTWRITEBYTECODE is set, each process of each test would compile the source again.
bytecode: $(INSTALLED)
	$(BIN)/python -m compileall -q src

test: bytecode
	$(PYTEST) -m "not slow and not cluster and not gpu"

slurm:
	scripts/slurm.sh install

test-cluster: bytecode slurm
	$(NO_GPU) scripts/slurm.sh run $(BIN)/pytest tests/cluster -m "cluster and not slow"

# The timed tests have the GPU to themselves, and print their table even if another test has failed.
test-gpu: bytecode
	$(BIN)/pytest tests/gpu -rfEs -m "not timed" -n auto --maxprocesses 8 --dist worksteal; \
	status=$$?; $(BIN)/pytest tests/gpu -rfEs -m timed && exit $$status

test-all: slurm test-gpu
	$(PYTEST) -m "not cluster and not gpu"; \
	status=$$?; $(NO_GPU) scripts/slurm.sh run $(BIN)/pytest tests/cluster -m cluster && exit $$status

lint: $(INSTALLED)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
