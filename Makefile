PYTHON ?= python3
BIN := .venv/bin
INSTALL := $(BIN)/python -m pip install --quiet --constraint constraints.txt
LOWEST ?= .venv-lowest

# Without cached bytecode, each process that a test starts would compile the package again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo docs test quick lint pytest lowest system-packages

# Run it again to resume; delete runs/demo to start afresh.
demo: .venv/.installed
	$(BIN)/dreamloom train atari --out runs/demo $(ARGS)

# Writes the config reference, docs/config.md, from the source.
docs: .venv/.installed-dev
	$(BIN)/python docs/make_reference.py

test:
	$(MAKE) --jobs 2 --no-print-directory lint pytest

# The tests that train no recipe and start no process.
quick: .venv/.installed-dev
	$(BIN)/pytest --numprocesses 2 --dist worksteal --quick

lint: .venv/.installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

pytest: .venv/.installed-dev system-packages
	@command -v chromium >/dev/null || $(BIN)/playwright install chromium || echo "The browser tests will skip."
	$(BIN)/pytest --numprocesses 2 --dist worksteal

# Runs the smoke recipes and the device checks at the lowest versions that pyproject.toml allows. On Linux that means a
# CUDA build of torch, of several GB.
lowest:
	$(PYTHON) -m venv $(LOWEST)
	$(LOWEST)/bin/python -m pip install --quiet uv pytest hypothesis
	$(LOWEST)/bin/uv pip install --quiet --python $(LOWEST) --resolution lowest-direct \
		--editable '.[dmc,export,images,minari,textarena,wandb]'
	$(LOWEST)/bin/pytest tests/smoke.py tests/training/test_devices.py

# Chromium for the browser tests, and OSMesa for DeepMind Control. This needs Debian and root.
system-packages:
	@if [ "$$(id -u)" = 0 ] && command -v apt-get >/dev/null && ! dpkg -s chromium libosmesa6 >/dev/null 2>&1; then \
		apt-get update -qq && apt-get install -y -qq --no-install-recommends chromium libosmesa6 >/dev/null \
			|| echo "Could not install chromium and libosmesa6."; \
	fi

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/.installed: pyproject.toml constraints.txt | $(BIN)/python
	$(INSTALL) --editable .
	touch $@

.venv/.installed-dev: pyproject.toml constraints.txt | $(BIN)/python
	$(INSTALL) --editable '.[dev]'
	touch $@ .venv/.installed
