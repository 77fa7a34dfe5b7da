# The interpreter for .venv. If empty, scripts/create_venv.sh selects the newest supported one.
PYTHON ?=
BIN := .venv/bin
INSTALL := $(BIN)/python -m pip install --quiet --constraint constraints.txt

.PHONY: demo install test lint bench lock FORCE

demo: .venv/.ground
	$(BIN)/skytally demo $(ARGS)

install: .venv/.ground

test: .venv/.dev
	$(BIN)/pytest --numprocesses 4 --dist worksteal $(ARGS)

lint: .venv/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: .venv/.dev
	$(BIN)/python benchmarks/all.py $(ARGS)

# Pins the latest releases for the targets above; a plain `pip install` uses the ranges in pyproject.toml.
lock: .venv/.dev
	$(BIN)/uv pip compile pyproject.toml --extra dev --universal --python-version 3.10 --no-header --no-annotate \
		--upgrade --quiet --output-file constraints.txt

# Checked on every run. The file's mtime changes only if .venv is recreated, which triggers a reinstall.
.venv/pyvenv.cfg: FORCE
	@sh scripts/create_venv.sh .venv $(PYTHON)

.venv/.ground .venv/.dev: .venv/.%: pyproject.toml constraints.txt .venv/pyvenv.cfg
	$(INSTALL) --editable '.[$*]'
	touch $@
