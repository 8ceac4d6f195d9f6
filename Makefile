PYTHON ?= python3
# For the benchmark alone: torchmonarch has no build for a later Python.
TORCHMONARCH_PYTHON ?= python3.13

BIN := .venv/bin
IN_VENV := PATH="$(CURDIR)/$(BIN):$$PATH"
INSTALLED := .venv/.installed
PEERS_INSTALLED := .venv-peers/.installed
TORCHMONARCH_INSTALLED := .venv-torchmonarch/.installed
NODE_INSTALLED := labextension/node_modules/.package-lock.json
BUNDLES := labextension/bundle monarch_kernel/live/bundle
NOTEBOOK := notebooks/01_train_across_cells.ipynb
# Named on pip's command line, so that pip does not fetch a newer torch before it meets the pin.
TORCH := $(shell grep -o 'torch==[0-9.]*' pyproject.toml)

.DEFAULT_GOAL := help
.PHONY: help setup demo lab test lint bench labextension labextension-check clean

help:
	@echo "make demo    Train a small language model on 4 ranks, printing each notebook cell's output"
	@echo "make lab     Open that notebook in JupyterLab"
	@echo "make test    Run the tests; ARGS='-n 3' runs them in three processes"
	@echo "make lint    Check style, formatting and types"
	@echo "make bench   Time Monarch Notebook beside its peers, which it installs in .venv-peers and .venv-torchmonarch"
	@echo "make setup   Only install into .venv, which the targets above do when they need to"
	@echo "make clean   Remove the environments, builds and caches"
	@echo
	@echo "With Node 26 or newer, after a change to labextension/:"
	@echo "make labextension        Build the bundles of the JupyterLab panel and the log widget"
	@echo "make labextension-check  Check its formatting and types, and that the committed bundles are current"
	@echo
	@echo "PYTHON=python3.15 chooses the Python (3.15 or newer) for a new environment."
	@echo "ARGS='...' passes options to lab, test and bench."

setup: $(INSTALLED)

demo: $(INSTALLED)
	$(BIN)/python notebooks/run.py $(NOTEBOOK)

lab: $(INSTALLED)
	$(IN_VENV) jupyter lab $(if $(filter 0,$(shell id -u)),--allow-root) $(ARGS) $(NOTEBOOK)

test: $(INSTALLED)
	$(BIN)/python -m pytest $(ARGS)

lint: $(INSTALLED)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

bench: $(INSTALLED) $(PEERS_INSTALLED) $(TORCHMONARCH_INSTALLED)
	$(BIN)/python -m benchmarks.run --peers .venv-peers/bin/python --torchmonarch .venv-torchmonarch/bin/python \
		--plot docs/images/performance.png $(ARGS)

labextension: $(NODE_INSTALLED) | $(INSTALLED)
	$(IN_VENV) npm --prefix labextension run build

labextension-check: labextension
	npm --prefix labextension run lint
	@! git status --porcelain --untracked-files=all $(BUNDLES) | grep . || { \
		echo "The committed bundles are not current. They have now been built: commit these files."; \
		exit 1; } >&2

clean:
	rm -rf labextension/lib labextension/node_modules
	rm -rf .venv .venv-peers .venv-torchmonarch dist .hypothesis .mypy_cache .pytest_cache .ruff_cache
	find . -name __pycache__ -type d -prune -exec rm -rf {} +

# An editable install copies the panel's bundle, so a new one is installed again.
$(INSTALLED): pyproject.toml $(wildcard labextension/bundle/package.json) | .venv/bin/pip
	$(BIN)/python -m pip install $(TORCH) --editable '.[dev,lab,torchx]'
	@touch $@

$(NODE_INSTALLED): labextension/package-lock.json
	npm --prefix labextension ci --ignore-scripts

$(PEERS_INSTALLED): benchmarks/peers.txt pyproject.toml | .venv-peers/bin/pip
	.venv-peers/bin/python -m pip install $(TORCH) -r benchmarks/peers.txt
	@touch $@

$(TORCHMONARCH_INSTALLED): pyproject.toml
	$(TORCHMONARCH_PYTHON) -m venv .venv-torchmonarch
	.venv-torchmonarch/bin/python -m pip install $(TORCH) torchmonarch==0.7.0 psutil
	@touch $@

# pip is the last thing that venv writes, so a half-made environment is made again.
.venv/bin/pip .venv-peers/bin/pip: %/bin/pip:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 15))' 2>/dev/null || { \
		echo "Python 3.15 or newer is needed, but '$(PYTHON) --version' says: $$($(PYTHON) --version 2>&1)"; \
		echo "Name another one, as in: make $(MAKECMDGOALS) PYTHON=python3.15"; \
		exit 1; } >&2
	$(PYTHON) -m venv $*
