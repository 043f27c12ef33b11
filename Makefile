MODEL ?= HuggingFaceTB/SmolLM2-135M-Instruct
PYTHON ?= python3

BIN := .venv/bin
INSTALLED := .venv/.installed
NATIVE_SOURCES := CMakeLists.txt $(shell find shoal/kernels/cpu/csrc -type f)

.PHONY: install serve test test-fast test-clients test-k8s manifests lint format lock

install: $(INSTALLED)

serve: $(INSTALLED)
	exec $(BIN)/shoal serve "$(MODEL)" $(ARGS)

test: $(INSTALLED)
	$(BIN)/pytest --numprocesses 2 --dist loadgroup --no-loadscope-reorder $(ARGS)

# For the edit loop. tests/conftest.py says what is left out.
test-fast: $(INSTALLED)
	$(BIN)/pytest --numprocesses 2 --dist loadgroup --fast $(ARGS)

# Coding agents, SDKs and lm-eval, which bring many packages with them. It needs npm.
test-clients: $(INSTALLED)
	$(BIN)/pip install --quiet --constraint requirements.lock --editable '.[dev,clients]'
	npm ci --prefix tests/clients --ignore-scripts --no-audit --no-fund
	$(BIN)/pytest tests/clients $(ARGS)

# The manifests, on a real Kubernetes API server and on real Ray nodes. Linux only.
test-k8s: $(INSTALLED)
	scripts/test_k8s.sh $(ARGS)

manifests: $(INSTALLED)
	$(BIN)/python scripts/manifests.py

lint: $(INSTALLED)
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports

format: $(INSTALLED)
	$(BIN)/ruff format
	$(BIN)/ruff check --fix

# Keeps the pins that still fit. ARGS=--upgrade moves them all, except torch's.
lock:
	echo 'torch==2.13.0' | $(BIN)/uv pip compile pyproject.toml --extra dev --constraints - \
		--universal --python-version 3.11 --no-annotate --custom-compile-command 'make lock' \
		--quiet --output-file requirements.lock $(ARGS)

$(INSTALLED): pyproject.toml requirements.lock $(NATIVE_SOURCES)
	PYTHON="$(PYTHON)" scripts/install.sh
	touch $@
