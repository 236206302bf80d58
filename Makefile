PYTHON ?= python3
VENV ?= .venv
BIN = $(VENV)/bin
# The release that the tests are known to pass on. The package itself takes any recent one.
TORCH ?= torch==2.13.0
OLDEST = $(VENV)/oldest-lightning/site-packages
HF = $(VENV)/hugging-face
ESLINT = $(VENV)/eslint/node_modules/.bin/eslint
PIP = $(BIN)/python -m pip install --quiet
PYTEST = $(BIN)/python -m pytest -n 3 --dist worksteal

.PHONY: demo test quick lint system

demo: $(VENV)/installed
	$(BIN)/nbslurm demo

test: $(VENV)/installed-dev $(OLDEST) $(HF)/downloaded system
	$(PYTEST)
	PYTHONPATH=$(abspath $(OLDEST)) $(PYTEST) -m both_ends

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
	@tests/install-system-packages

# The sidebar is copied into the environment, even by an editable install.
$(VENV)/installed: pyproject.toml $(shell find extensions/jupyterlab -type f)
	test -x $(BIN)/python || $(PYTHON) -m venv $(VENV)
	$(PIP) "$(TORCH)"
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

# Only linting needs Node.
$(ESLINT): | $(VENV)/installed
	npm install --silent --prefix $(VENV)/eslint eslint@9
