# Each target sets itself up in $(VENV). Another Python: make test PYTHON=python3.13 VENV=.venv313
PYTHON ?= python3
VENV ?= .venv
# Most tests wait for other processes, so several run at once even on two cores.
AT_ONCE ?= 3
SEEDS ?= 1000-3000
NEWEST := .venv-newest
BIN := $(VENV)/bin
# Where root may make namespaces, tests get process ids and a network of their own.
ISOLATE := $(shell tests/bin/offline true 2>/dev/null && echo tests/bin/offline)
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test test-here test-pilots test-newest simulate lint docs bench
.PRECIOUS: $(VENV)/with-%

demo: $(VENV)/base
	$(BIN)/python examples/compress.py

# With ARGS that name tests, only those run.
test: test-here $(if $(filter tests/%,$(ARGS)),,test-pilots)

test-here: $(VENV)/with-test
	$(ISOLATE) $(BIN)/python -m pytest -q -n $(AT_ONCE) $(ARGS)

# Beside a throwaway Slurm cluster, where one can be started. Elsewhere most of these skip.
test-pilots: CLUSTER = $(shell tests/bin/with-slurm true 2>/dev/null && echo tests/bin/with-slurm)
test-pilots: $(VENV)/with-test
	$(ISOLATE) $(CLUSTER) $(BIN)/python -m pytest -q -p no:cacheprovider tests/pilots $(ARGS)

# The tests that tests/core.txt lists, on the newest Python of conda-forge.
test-newest: $(NEWEST)/ready
	$(NEWEST)/bin/python -VV
	$(ISOLATE) $(NEWEST)/bin/python -m pytest -q -n $(AT_ONCE) \
		$(or $(ARGS),$(shell grep '^tests/' tests/core.txt))

simulate: $(VENV)/base
	$(BIN)/python tests/simulator $(SEEDS)

lint: $(VENV)/with-lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# Makes the reference anew from docstrings and --help, and builds the manual into site/.
docs: $(VENV)/with-docs
	$(BIN)/python scripts/make_reference.py
	$(BIN)/mkdocs build --strict

bench: $(VENV)/with-bench
	command -v parallel >/dev/null || apt-get install -y -qq parallel || true
	command -v mpicc.mpich >/dev/null || apt-get install -y -qq mpich libmpich-dev || true
	$(ISOLATE) $(BIN)/python bench/run.py $(ARGS)

$(VENV)/base: pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install -q --no-compile -e .
	touch $@

$(VENV)/with-%: $(VENV)/base
	$(BIN)/python -m pip install -q --no-compile -e '.[$*]'
	touch $@

$(NEWEST)/ready: pyproject.toml
	@command -v micromamba >/dev/null || { echo "install micromamba, to get the newest Python" >&2; exit 1; }
	rm -rf $(NEWEST)
	micromamba create -q -y -p $(CURDIR)/$(NEWEST) --override-channels -c conda-forge 'python>=3.15' pip
	$(NEWEST)/bin/python -m pip install -q --no-compile --root-user-action ignore -e '.[test-core]'
	touch $@
