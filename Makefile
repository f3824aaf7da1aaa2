# Every target sets up what it needs in .venv. It takes only Python 3.15 or later.

BIN := .venv/bin
LOCK := requirements.lock
CHECK_VERSION := -c 'import sys; sys.exit(sys.version_info < (3, 15))' 2>/dev/null
PYTHON ?= $(shell for name in python3 python3.15; do $$name $(CHECK_VERSION) && echo $$name && break; done)

# A .venv that an older Python created is created again.
ifeq ($(shell $(BIN)/python $(CHECK_VERSION) && echo supported),)
.PHONY: $(BIN)/uv
endif

# Some images set it. Every process would then compile all that it imports, which takes seconds.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo dev test interop sabotage chaos bench lint format lock

demo: .venv/installed-local
	@$(BIN)/counterfoil demo

dev: .venv/installed-local
	@$(BIN)/counterfoil dev --dir .counterfoil

# Each process starts its own servers, which end too soon to gain from Java's slower compiler.
# For example: make test ARGS="--containers -k relay"
test: .venv/installed-dev
	JAVA_TOOL_OPTIONS=-XX:TieredStopAtLevel=1 $(BIN)/pytest --numprocesses 3 --dist loadgroup $(ARGS)

# Against the real Spring Kafka and Debezium. It needs JDK 25, and fetches their jars once.
interop: .venv/installed-dev
	$(BIN)/pytest -m interop tests/interop $(ARGS)

# Shows that the chaos suite and the demo notice a broken product.
sabotage: .venv/installed-dev
	$(BIN)/pytest -m sabotage $(ARGS)

# For example: make bench SCENARIO=ratios ARGS="--scale 0.1"
bench: .venv/installed-bench
	$(BIN)/python -m benchmarks $(SCENARIO) $(ARGS)

# For another schedule: make chaos ARGS="--seed 2"
chaos: .venv/installed-dev
	$(BIN)/python -m tests.chaos --faults 200 --operations 200000 --brokers 3 --outage 45 $(ARGS)

lint: .venv/installed-dev
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports --no-logo

format: .venv/installed-dev
	$(BIN)/ruff check --select I --fix
	$(BIN)/ruff format

# Keeps the pins that still fit pyproject.toml. For the newest: make lock ARGS=--upgrade
lock: | $(BIN)/uv
	$(BIN)/uv pip compile pyproject.toml --quiet --all-extras --universal --python-version 3.15 --no-annotate \
		--custom-compile-command "make lock" --output-file $(LOCK) $(ARGS)

# One stamp for each extra, so that the demo does not wait for the test tools.
.venv/installed-%: pyproject.toml $(LOCK) | $(BIN)/uv
	@echo "Installing counterfoil[$*] into .venv"
	@$(BIN)/uv pip install --quiet --python $(BIN)/python --constraint $(LOCK) --editable ".[$*]"
	@touch $@

$(BIN)/uv:
	@echo "Creating .venv"
	@$(or $(PYTHON),$(error Found no Python 3.15 or later. Name one with PYTHON=/path/to/python)) -m venv --clear .venv
	@$(BIN)/python -m pip install --quiet --disable-pip-version-check --constraint $(LOCK) uv
