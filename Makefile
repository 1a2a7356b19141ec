# Each target sets itself up in $(VENV). Another Python: make test PYTHON=python3.13 VENV=.venv313
PYTHON ?= python3
VENV ?= .venv
# Most tests wait for other processes, so several run at once even on two cores.
AT_ONCE ?= 3
SEEDS ?= 1000-3000
NEWEST := .venv-newest
OPENMPI5 := .venv-openmpi5
BIN := $(VENV)/bin
# Where root may make namespaces, tests get process ids and a network of their own.
ISOLATE := $(shell tests/bin/offline true 2>/dev/null && echo tests/bin/offline)
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test test-here test-pilots test-slurm test-gridengine test-newest simulate lint docs bench
.PRECIOUS: $(VENV)/with-%

demo: $(VENV)/base
	$(BIN)/python examples/compress.py

# With ARGS that name tests, only those run.
test: test-here $(if $(filter tests/%,$(ARGS)),,test-pilots)

test-here: $(VENV)/with-test $(OPENMPI5)/ready
	$(ISOLATE) $(BIN)/python -m pytest -q -n $(AT_ONCE) --dist worksteal $(ARGS)

# Beside throwaway clusters, where those can be started. Elsewhere most of these skip.
test-pilots: $(VENV)/with-test $(OPENMPI5)/ready
	$(MAKE) -j2 --output-sync test-slurm test-gridengine

can-start = $(shell tests/bin/with-$(1) true 2>/dev/null && echo tests/bin/with-$(1))
PILOT_TESTS = $(BIN)/python -m pytest -q -p no:cacheprovider tests/pilots $(ARGS)

# Each worker of pytest has a cluster to itself.
test-slurm: CLUSTER = $(call can-start,slurm)
test-slurm:
	$(ISOLATE) $(PILOT_TESTS) -m 'not gridengine' \
		$(if $(CLUSTER),--dist loadgroup --tx '$(AT_ONCE)*popen//python=$(CLUSTER) $(BIN)/python')

# Status 5 means that ARGS chose no test.
test-gridengine:
	$(ISOLATE) $(call can-start,gridengine) $(PILOT_TESTS) -m gridengine || [ $$? = 5 ]

# The tests that tests/core.txt lists, on the newest Python of conda-forge.
test-newest: $(NEWEST)/ready
	$(NEWEST)/bin/python -VV
	$(ISOLATE) $(NEWEST)/bin/python -m pytest -q -n $(AT_ONCE) --dist worksteal \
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

# Debian has Open MPI 4. Without micromamba, the tests of version 5 skip, except in CI.
$(OPENMPI5)/ready:
	! command -v micromamba >/dev/null || { rm -rf $(OPENMPI5) && micromamba create -q -y \
		-p $(CURDIR)/$(OPENMPI5) --override-channels -c conda-forge 'openmpi>=5' && touch $@; }

$(NEWEST)/ready: pyproject.toml
	@command -v micromamba >/dev/null || { echo "install micromamba, to get the newest Python" >&2; exit 1; }
	rm -rf $(NEWEST)
	micromamba create -q -y -p $(CURDIR)/$(NEWEST) --override-channels -c conda-forge 'python>=3.15' pip
	$(NEWEST)/bin/python -m pip install -q --no-compile --root-user-action ignore -e '.[test-core]'
	touch $@
