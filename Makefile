PYTHON ?= python3

# Taken as typed, and handed on through the environment, so that quotes and dollar signs stay text.
override Q := $(value Q)
override ICS := $(value ICS)
export Q ICS

.PHONY: demo test lint docs

demo: .venv-demo/.ready
	@.venv-demo/bin/toolaware demo --ics="$$ICS" -- "$$Q"

test: .venv/.ready
	.venv/bin/pytest -q -n auto --maxprocesses 4 $(ARGS)

lint: .venv/.ready
	.venv/bin/ruff check .
	.venv/bin/ruff format --check .
	.venv/bin/mypy --strict src
	.venv/bin/lint-imports --no-logo

docs: .venv/.ready
	.venv/bin/mkdocs build --strict

.venv-demo/.ready: EXTRAS = demo,local,sql
.venv/.ready: EXTRAS = dev,dev-frameworks
.venv-demo/.ready .venv/.ready: pyproject.toml constraints.txt
	@$(PYTHON) -c 'import sys; sys.exit("toolaware needs Python 3.11 or later. Try: make PYTHON=python3.12" if sys.version_info < (3, 11) else 0)'
	@echo "Installing into $(@D) ..."
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/pip install --quiet --constraint constraints.txt --editable '.[$(EXTRAS)]'
	@touch $@
