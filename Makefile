# Each target creates the virtual environment that it needs. PYTHON selects the interpreter.
PYTHON ?= python3
VENV ?= .venv
TORCHVISION_VENV ?= .venv-torchvision
BIN := $(VENV)/bin
PIP := $(BIN)/python -m pip install --quiet
KERNELS := setup.py pyproject.toml $(shell find src/tfrex/kernels -name '*.py' -o -name '*.pxd' -o -name '*.h')

.PHONY: demo test test-all lint bench bench-docs clean
.PRECIOUS: $(VENV)/.group-%

demo: $(VENV)/.installed
	$(BIN)/python examples/demo.py

test: $(VENV)/.group-test
	$(BIN)/python -m pytest -n auto -m "not partner" $(ARGS)

test-all: $(VENV)/.group-test $(VENV)/.group-partners $(TORCHVISION_VENV)/.installed $(VENV)/.azurite
	TFREX_AZURITE=$(VENV)/azurite/node_modules/.bin/azurite-blob \
	TFREX_REQUIRE_PARTNERS=1 TFREX_TORCHVISION_PYTHON=$(TORCHVISION_VENV)/bin/python $(BIN)/python -m pytest $(ARGS)

lint: $(VENV)/.group-test $(VENV)/.group-lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: $(VENV)/.group-test
	$(BIN)/python -m benchmarks $(ARGS)

bench-docs: $(VENV)/.group-test
	$(BIN)/python -m benchmarks.publish $(ARGS)

clean:
	rm -rf $(VENV) $(TORCHVISION_VENV) build dist src/*.egg-info src/tfrex/kernels/*.so src/tfrex/kernels/*/*.so

$(VENV)/.created:
	$(PYTHON) -m venv $(VENV)
	$(PIP) "pip>=25.1"
	touch $@

$(VENV)/.installed: $(VENV)/.created $(KERNELS)
	$(PIP) --editable .
	touch $@

$(VENV)/.group-%: pyproject.toml | $(VENV)/.installed
	$(PIP) --group $*
	touch $@

$(VENV)/.azurite: | $(VENV)/.created
	npm install --silent --no-package-lock --prefix $(VENV)/azurite azurite
	touch $@

# torchvision needs a later torch than the partners group has, so the tests run it in a subprocess.
$(TORCHVISION_VENV)/.installed:
	$(PYTHON) -m venv $(TORCHVISION_VENV)
	$(TORCHVISION_VENV)/bin/python -m pip install --quiet --no-compile torch==2.14.1 torchvision==0.29.1
	touch $@

-include fuzz/targets.mk
