# Every target installs its prerequisites into .venv. See docs/install.md.
PYTHON ?= python3.11
BIN := $(CURDIR)/.venv/bin
export PATH := $(BIN):$(PATH)

.PHONY: demo test lint bench chaos lock install servers test-tools
.NOTPARALLEL:

demo: install
	.venv/bin/python examples/demo.py $(ARGS)

test: lint servers test-tools
	.venv/bin/pytest --numprocesses 3 --dist loadfile $(ARGS)

lint: .venv/.dev
	.venv/bin/ruff check .
	.venv/bin/black --check --quiet --diff .
	scripts/typecheck.sh
	.venv/bin/lint-imports

bench: .venv/.dev servers
	.venv/bin/python benchmarks/run.py $(ARGS)

chaos: .venv/.dev servers
	PYTHONPATH=tests .venv/bin/python -P -m chaos $(ARGS)

lock: .venv/pyvenv.cfg
	.venv/bin/python scripts/lock.py

install: .venv/.runtime servers

servers: .venv/pyvenv.cfg
	@scripts/fetch-tools.sh temporal redis-server

test-tools: .venv/pyvenv.cfg
	@scripts/fetch-tools.sh chromium initdb promtool docker-compose

.venv/pyvenv.cfg:
	@command -v $(PYTHON) >/dev/null || { echo "Agent-Reach needs Python 3.11: install it, or run make PYTHON=/path/to/it" >&2; exit 1; }
	$(PYTHON) -m venv .venv

.venv/.runtime: requirements.lock pyproject.toml .venv/pyvenv.cfg
	.venv/bin/python -m pip install --quiet --no-deps --requirement requirements.lock --editable .
	@touch $@

.venv/.dev: requirements-dev.lock .venv/.runtime
	.venv/bin/python -m pip install --quiet --no-deps --requirement requirements-dev.lock
	@touch $@
