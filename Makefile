PYTHON ?= python3
BIN := .venv/bin
EXTRAS := cluster,datasets,dev,docs,export,mlflow,plot,tables,tune,video,wandb

.PHONY: setup pong cluster test test-quick resolve lowest lint docs reference

setup: .venv/.ready

# PARL goes in without its own pins: requirements.txt says why.
.venv/.ready: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet -e ".[$(EXTRAS)]"
	$(BIN)/python -m pip install --quiet --no-deps parl==2.2.1
	$(BIN)/python -m compileall -q parl_agents
	touch $@

pong: setup
	$(BIN)/parl-agents train ppo PongNoFrameskip-v4 --until-return 18

# In a network namespace of its own, so that it meets no other cluster of this machine, and stops none.
cluster: setup
	unshare --map-root-user --net benchmarks/one_machine.sh $(BIN)/parl-agents

# Three files at a time, in their order, so that two cores stay busy while the cluster tests wait.
test: setup
	$(BIN)/pytest -n 3 --dist loadfile --no-loadscope-reorder

test-quick: setup
	$(BIN)/pytest -n 2 --dist loadfile -m "not slow"

# Whether what `make setup` installs exists for the oldest and the newest Python. It installs nothing.
resolve: setup
	for version in 3.10 3.13; do \
		$(BIN)/uv pip compile --quiet --python $(BIN)/python --python-version $$version \
			--extra $(EXTRAS) pyproject.toml > /dev/null || exit; \
	done

# The tests, on the lowest version of each package that pyproject.toml allows. TESTS picks some of them.
LOWEST ?= build/lowest
lowest:
	$(PYTHON) -m venv --clear $(LOWEST)
	$(LOWEST)/bin/python -m pip install --quiet uv
	$(LOWEST)/bin/uv pip install --quiet --python $(LOWEST)/bin/python --compile-bytecode \
		--resolution lowest-direct -r pyproject.toml --extra datasets --extra export --extra plot --extra tables --extra tune --extra video
	$(LOWEST)/bin/python -m pip install --quiet -e . hypothesis mpe2 psutil pytest pytest-timeout tensorboard
	$(LOWEST)/bin/pytest $(or $(TESTS),--ignore tests/cluster --ignore tests/compat --ignore tests/algorithms/test_parl_parity.py)

lint: setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# The manual's site, in build/site. A broken link or anchor fails the build.
docs: setup
	NO_MKDOCS_2_WARNING=1 $(BIN)/mkdocs build --strict

# The pages that are generated from the code. They are committed, so that they can be read on GitHub too.
reference: setup
	$(BIN)/python docs/make_reference.py
	$(BIN)/python docs/make_defaults.py
