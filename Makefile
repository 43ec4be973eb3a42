PYTHON ?= python3
BIN := $(CURDIR)/.venv/bin
ACTIVE := VIRTUAL_ENV="$(CURDIR)/.venv" PATH="$(BIN):$$PATH"

.PHONY: demo test lint lab bench

demo: .venv/.installed
	@$(ACTIVE) muster run examples/demo/experiment.yaml

test: lint lab
	$(ACTIVE) pytest -n 2 --dist loadgroup $(ARGS)

lint: .venv/.installed
	$(ACTIVE) ruff check .
	$(ACTIVE) ruff format --check .
	$(ACTIVE) mypy
	$(ACTIVE) lint-imports

lab: .venv/.installed
	@sh scripts/install-lab.sh

bench: .venv/.installed
	@sh scripts/install-lab.sh --peers
	@for file in benchmarks/bench_*.py; do $(ACTIVE) PYTHONPATH=tests python $$file || exit; done

.venv/.installed: pyproject.toml requirements-dev.txt
	test -x .venv/bin/pip || $(PYTHON) -m venv .venv
	.venv/bin/pip install --quiet -r requirements-dev.txt -e '.[torch]'
	touch $@
