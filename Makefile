PYTHON ?= python3
BIN := .venv/bin
INSTALLED := .venv/installed
FLOORS ?= .venv/floors
MINIO ?= .venv/minio/bin/minio
AZURITE ?= .venv/azurite/node_modules/.bin/azurite-blob
TPC := build/tpc/bin/tpcgen-cli
ON_LOOPBACK := unshare --map-root-user --net sh -c 'ip link set lo up && exec "$$@"' --

export DAGSTER_DISABLE_TELEMETRY := 1
export DAGSTER_HOME ?= $(CURDIR)/.dagster_home

.PHONY: install demo ui lint test test-slow test-ui test-cluster test-servers test-tpc test-package test-floors bench clean

# pip compiles a package that it installs, but not an editable one. Each worker process starts sooner for it.
install: $(INSTALLED)
	@$(BIN)/python -m compileall -q cascade_dagster

$(INSTALLED): requirements.txt pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --requirement requirements.txt
	$(BIN)/pip install --quiet --no-deps --editable .
	$(BIN)/python -m cascade_dagster.kernels
	touch $@

$(DAGSTER_HOME):
	mkdir -p $@
	printf 'telemetry:\n  enabled: false\nnux:\n  enabled: false\n' > $@/dagster.yaml

demo: install | $(DAGSTER_HOME)
	$(BIN)/dagster job execute -f definitions.py -j demo
	@echo "The results are folders of Parquet files in $${CASCADE_EXAMPLES:-$(CURDIR)}/out:"
	@ls "$${CASCADE_EXAMPLES:-$(CURDIR)}/out" | grep -v '^_' | sed 's/^/  /'

ui: install | $(DAGSTER_HOME)
	PATH="$(CURDIR)/$(BIN):$$PATH" $(BIN)/dagster dev -w workspace.yaml $(ARGS)

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

test: install
	$(BIN)/pytest --numprocesses auto $(ARGS)

test-slow: install
	$(BIN)/pytest --numprocesses auto -m slow $(ARGS)

test-ui: install
	$(BIN)/pytest -m ui $(ARGS)

# conda-forge builds MinIO only for x86-64, so elsewhere it runs under qemu-user-static.
$(MINIO): | $(INSTALLED)
	micromamba create --quiet --yes --prefix .venv/minio --platform linux-64 --no-deps --channel conda-forge minio-server

test-cluster: install $(MINIO)
	MINIO=$(abspath $(MINIO)) $(ON_LOOPBACK) $(BIN)/pytest -m cluster $(ARGS)

$(AZURITE): | $(INSTALLED)
	npm install --silent --no-audit --no-fund --prefix .venv/azurite azurite@3.35.0

test-servers: install $(AZURITE)
	AZURITE=$(abspath $(AZURITE)) $(BIN)/pytest --numprocesses auto -m servers $(ARGS)

# The queries' texts are in extensions for an older DuckDB, which must not replace the one in .venv.
$(TPC): | $(INSTALLED)
	$(BIN)/pip install --quiet --target build/tpc tpcgen-cli==4.0.0 duckdb-extension-tpch==1.5.5 duckdb-extension-tpcds==1.5.5

test-tpc: install $(TPC)
	$(BIN)/pytest --numprocesses auto -m tpc $(ARGS)

test-package:
	tests/package/check $(PYTHON) $(ARGS)

$(FLOORS)/installed: tests/floors.txt pyproject.toml
	$(PYTHON) -m venv $(FLOORS)
	$(FLOORS)/bin/pip install --quiet --requirement tests/floors.txt --editable '.[s3,azure,delta,iceberg,postgres,sqlite,excel,dev]'
	touch $@

test-floors: $(FLOORS)/installed
	$(FLOORS)/bin/pytest --numprocesses auto $(ARGS)

bench: install $(TPC)
	$(BIN)/python -m benchmarks $(ARGS)

clean:
	rm -rf .venv .dagster_home build data out *.egg-info
