# An active virtual or conda environment is used if there is one; otherwise .venv is made.
ENV := $(or $(VIRTUAL_ENV),$(CONDA_PREFIX),$(CURDIR)/.venv)
PYTHON := "$(ENV)/bin/python"
STAMP := "$(ENV)/.uvit-installed"

.PHONY: demo paper test lint setup

demo: setup
	$(PYTHON) -m uvit.cli reproduce --budget demo

paper: setup
	$(PYTHON) -m uvit.cli reproduce --in-place

test: setup
	$(PYTHON) -m pytest --numprocesses auto --maxprocesses 4 --maxschedchunk 1

lint: setup
	$(PYTHON) -m ruff check .
	$(PYTHON) -m ruff format --check .
	$(PYTHON) -m mypy
	"$(ENV)/bin/lint-imports" --no-cache --no-logo

# Installs again when pyproject.toml has changed, or the environment last served another checkout.
setup:
	@test -x $(PYTHON) || python3 -m venv "$(ENV)"
	@(pwd; cat pyproject.toml) | cmp -s - $(STAMP) || { \
		echo "Installing into $(ENV)"; \
		{ $(PYTHON) -c "import pip" 2>/dev/null || $(PYTHON) -m ensurepip; } && \
		$(PYTHON) -m pip install --quiet --editable ".[dev]" && \
		(pwd; cat pyproject.toml) > $(STAMP); }
