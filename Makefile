PYTHON ?= python3
BIN := .venv/bin
INSTALLED := .venv/installed

.PHONY: install demo test test-thorough lint docs megablocks gpu-build gpu-check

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

gpu-check: $(INSTALLED)
	$(BIN)/moediff bench check
