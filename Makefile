PYTHON ?= python3
BIN := .venv/bin

.PHONY: train test bench accuracy

train: .venv/installed
	$(BIN)/python train.py fit --config configs/fm_context.yaml

test: .venv/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	OMP_NUM_THREADS=1 $(BIN)/pytest -q --numprocesses auto --maxprocesses 4

bench: .venv/installed .venv-peers/installed
	$(BIN)/python benchmarks/speed.py

accuracy: .venv/installed .venv-peers/installed
	$(BIN)/python benchmarks/accuracy.py

.venv-peers/installed: benchmarks/peers.txt
	$(PYTHON) -m venv .venv-peers
	.venv-peers/bin/pip install --quiet wheel 'setuptools<80' numpy
	.venv-peers/bin/pip install --quiet --requirement benchmarks/peers.txt
	touch $@

.venv/installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --constraint constraints.txt --editable '.[dev]'
	touch $@
