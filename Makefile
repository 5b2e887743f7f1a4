PYTHON ?= python3
BIN := .venv/bin
INSTALLED := .venv/installed
KIT := offline-kit
KIT_PYTHON ?= 3.12
KIT_PLATFORM ?= manylinux2014_x86_64
KIT_OPTIONS := --quiet --no-deps --constraint $(KIT)/versions.txt

.PHONY: install demo test test-thorough lint docs megablocks gpu-build gpu-check offline-kit

install: $(INSTALLED)

$(INSTALLED): pyproject.toml constraints.txt
	test -x $(BIN)/python || $(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet --constraint constraints.txt --editable '.[dev]'
	touch $@

demo: $(INSTALLED)
	DS_ACCELERATOR=cpu $(BIN)/deepspeed --log_level error --num_gpus 2 launch/train.py --config configs/digits.yaml parallel.expert_parallel=2
	$(BIN)/moediff sample runs/digits --out runs/digits/samples --num 200

test: $(INSTALLED)
	$(BIN)/python -m pytest --numprocesses 2 --dist loadfile -m 'not slow and not gpu_build and not thorough'

test-thorough: $(INSTALLED)
	$(BIN)/python -m pytest --numprocesses 2 --dist loadfile -m 'thorough and not slow and not alone'
	$(BIN)/python -m pytest -m alone tests/launch

lint: $(INSTALLED)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

docs: $(INSTALLED)
	$(BIN)/python docs/generate_reference.py

megablocks: $(INSTALLED)
	launch/install_megablocks.sh $(BIN)/python

# Compiles the kernels for three kinds of GPU, and needs none.
gpu-build: $(INSTALLED)
	$(BIN)/python -m pytest --numprocesses 2 -m gpu_build tests/kernels

# As in `make gpu-check CHECK='--parts kernels step'`. Where there is a kit and no .venv, it uses the kit.
ifeq ($(wildcard $(INSTALLED) $(KIT)),$(KIT))
gpu-check:
	$(PYTHON) -m pip install --quiet --no-index --no-deps --upgrade --target $(KIT)/site $(KIT)/*.whl
	PYTHONPATH="$$PWD:$$PWD/$(KIT)/site" $(PYTHON) -m moediff bench check $(CHECK)
else
gpu-check: $(INSTALLED)
	$(BIN)/moediff bench check $(CHECK)
endif

# Wheels for a GPU node with no network. Only pydantic-core depends on that node's Python.
offline-kit: $(INSTALLED)
	rm -rf $(KIT) && mkdir $(KIT)
	$(BIN)/python -m pip list --format freeze --exclude-editable > $(KIT)/versions.txt
	$(BIN)/python -m pip wheel $(KIT_OPTIONS) --wheel-dir $(KIT) --requirement launch/offline-kit.txt
	$(BIN)/python -m pip download $(KIT_OPTIONS) --dest $(KIT) --only-binary :all: \
		--python-version $(KIT_PYTHON) --platform $(KIT_PLATFORM) pydantic-core
	du -sh $(KIT)
