PYTHON ?= python3
VENV ?= .venv
BIN = $(VENV)/bin
# The release that the tests are known to pass on. The package itself takes any recent one.
TORCH ?= torch==2.13.0
# A Python that has torch already, as a conda environment often does, lends it to the environment made here.
FIND_TORCH = import importlib.util, sys; sys.exit(importlib.util.find_spec('torch') is None)
OLDEST = $(VENV)/oldest-lightning/site-packages
HF = $(VENV)/hugging-face
DEEPSPEED = $(VENV)/deepspeed/site-packages
ESLINT = $(VENV)/eslint/node_modules/.bin/eslint
PIP = $(BIN)/python -m pip install --quiet
IN_PARALLEL = -n 3 --dist worksteal
PYTEST = $(BIN)/python -m pytest $(IN_PARALLEL)
# A machine with a GPU may have no network, so its own Python serves where there is no environment yet.
GPU_PYTHON ?= $(firstword $(wildcard $(BIN)/python) $(PYTHON))

.PHONY: demo test gpu-test quick lint system

demo: $(VENV)/installed
	$(BIN)/nbslurm demo

test: $(VENV)/installed-dev $(OLDEST) $(HF)/downloaded $(DEEPSPEED) system
	$(PYTEST)
	PYTHONPATH=$(abspath $(OLDEST)) $(PYTEST) -m both_ends
	$(BIN)/python -m tests.support.second_site $(IN_PARALLEL) -m "both_sites or second_site"

gpu-test: export PYTHONPATH := $(CURDIR):$(PYTHONPATH)
gpu-test:
	TEST_NEEDS_GPU=1 $(GPU_PYTHON) -m pytest tests/local/test_gpu.py
	$(GPU_PYTHON) -m benchmarks.gpu_step

quick: $(VENV)/installed-dev
	$(BIN)/python -m pytest -q -m "not slow"

lint: $(VENV)/installed-dev $(ESLINT)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	cd extensions/jupyterlab && $(abspath $(ESLINT)) static

# What the test cluster and the browser tests need. Elsewhere than as root on Debian, those tests skip.
system:
	@tests/support/install-system-packages
	@tests/support/install-second-site

# The sidebar is copied into the environment, even by an editable install.
$(VENV)/installed: pyproject.toml $(shell find extensions/jupyterlab -type f)
	test -x $(BIN)/python || $(PYTHON) -m venv $(VENV) $$($(PYTHON) -c "$(FIND_TORCH)" && echo --system-site-packages)
	$(BIN)/python -c "$(FIND_TORCH)" || $(PIP) "$(TORCH)" || $(PIP) torch
	$(PIP) -e .
	touch $@

$(VENV)/installed-dev: $(VENV)/installed
	$(PIP) -e ".[dev]"
	touch $@

$(OLDEST): | $(VENV)/installed
	$(PIP) --no-deps --target $@ "lightning==2.5.0.post0"

# Apart from the other packages, since torchmetrics would import transformers in every job.
$(HF)/downloaded: | $(VENV)/installed
	$(PIP) --target $(HF)/site-packages transformers
	PYTHONPATH=$(HF)/site-packages HF_HOME=$(HF)/home $(BIN)/python -c "import transformers as t; \
		name = 'sentence-transformers/all-MiniLM-L6-v2'; t.AutoTokenizer.from_pretrained(name); t.AutoModel.from_pretrained(name)"
	touch $@

# Apart too, since Lightning would import it.
$(DEEPSPEED): | $(VENV)/installed
	DS_ACCELERATOR=cpu $(PIP) --no-deps --target $@ deepspeed einops hjson ninja py-cpuinfo

# Only linting needs Node.
$(ESLINT): | $(VENV)/installed
	npm install --silent --prefix $(VENV)/eslint eslint@9
