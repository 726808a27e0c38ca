PYTHON ?= python3
BIN := .venv/bin
INSTALLED := .venv/.installed

.PHONY: install run test test-cluster test-pages test-packed test-workflows test-slow lint install-check kvpress-check cluster-check gpu-check

install: $(INSTALLED)

$(INSTALLED): pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet --constraint constraints.txt --editable ".[dev]"
	touch $@

run: install
	$(BIN)/qkvbench run benchmarks.yaml

test: install
	OMP_WAIT_POLICY=PASSIVE $(BIN)/python -m pytest -n 2 --dist loadfile --no-loadscope-reorder

# Placement, faults and submissions on standing Ray clusters.
test-cluster: install
	OMP_WAIT_POLICY=PASSIVE $(BIN)/python -m pytest -n 2 --dist loadfile -m "cluster and not slow"

# The dashboard's charts and controls in Chromium, on a laptop's screen and a phone's.
test-pages: install
	OMP_WAIT_POLICY=PASSIVE $(BIN)/python -m pytest -n 2 --dist loadfile -m "pages and not slow"

# The CPU kernels of every cache format, exact tokens and eviction, which take long to compile.
test-packed: install
	OMP_WAIT_POLICY=PASSIVE $(BIN)/python -m pytest -n 2 -m "packed and not slow"

# Several suites or commands in a row: shrink, export and import, pruning, repeating a run.
test-workflows: install
	OMP_WAIT_POLICY=PASSIVE $(BIN)/python -m pytest -n 2 --dist loadfile -m "workflows and not (cluster or pages or slow)"

# The tests that combine a cluster, a browser or long training.
test-slow: install
	OMP_WAIT_POLICY=PASSIVE $(BIN)/python -m pytest -m slow

# Installs from a wheel and from a git URL, each in a new environment. FROM=wheel picks one.
install-check: install
	$(BIN)/python -m pytest -m install -k "$(FROM)" tests/test_install.py

# kvpress needs an older transformers, which is installed where only its own process sees it.
kvpress-check: install
	$(BIN)/python -m pip install --quiet --upgrade --target build/kvpress transformers==5.2.0 cachetools fire
	$(BIN)/python -m pip install --quiet --upgrade --target build/kvpress --no-deps kvpress==0.5.5
	$(BIN)/python benchmarks/kvpress_rows.py build/kvpress

# A cluster in a private network with no way out. It needs root, iproute2, PostgreSQL and minio.
cluster-check: install
	$(BIN)/python -m pip install --quiet --constraint constraints.txt --editable ".[dev,s3]"
	OMP_WAIT_POLICY=PASSIVE unshare --net --pid --fork --mount-proc --kill-child \
		sh -c '$(BIN)/python -m pytest -m network tests/orchestrator/executors/ray/test_network.py; exit $$?'

# For a machine that already has a CUDA build of torch: make gpu-check GPU_PYTHON=python3
GPU_PYTHON ?= $(BIN)/python
gpu-check: $(if $(filter $(BIN)/python,$(GPU_PYTHON)),install)
	$(GPU_PYTHON) -m benchmarks.gpu

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
