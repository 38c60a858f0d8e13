PYTHON ?= python$(shell cat .python-version)
BIN := .venv/bin

.PHONY: train test lint pytest test-lowest bench accuracy sweep final chain

train: .venv/installed
	$(BIN)/python train.py fit --config configs/fm_context.yaml

test: .venv/installed
	$(MAKE) --no-print-directory --jobs 2 lint pytest

lint: .venv/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

pytest: .venv/installed
	OMP_NUM_THREADS=1 $(BIN)/pytest -q --numprocesses auto --maxprocesses 4 --dist worksteal

test-lowest: .venv-lowest/installed
	OMP_NUM_THREADS=1 .venv-lowest/bin/pytest -q --numprocesses auto --maxprocesses 4

sweep: .venv/installed
	$(BIN)/python benchmarks/sweep.py

final: .venv/installed
	$(BIN)/python benchmarks/final.py

chain: .venv/installed
	$(BIN)/python benchmarks/chain.py

bench: .venv/installed .venv-peers/installed
	$(BIN)/python benchmarks/speed.py
	$(BIN)/python benchmarks/ranking.py speed scale

accuracy: .venv/installed .venv-peers/installed
	$(BIN)/python benchmarks/accuracy.py
	$(BIN)/python benchmarks/ranking.py accuracy new_items

.venv-peers/installed: benchmarks/peers.txt
	$(PYTHON) -m venv .venv-peers
	.venv-peers/bin/pip install --quiet wheel 'setuptools<80' numpy
	.venv-peers/bin/pip install --quiet --requirement benchmarks/peers.txt
	touch $@

# Each lower bound of pyproject.toml as a pin, and torch and Triton as in constraints.txt.
.venv-lowest/installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv --clear .venv-lowest
	grep -oE '"[a-z-]+(\[[a-z]+\])?>=[0-9.]+' pyproject.toml | grep -vE '"(torch|triton|setuptools)>' \
		| sed -E 's/"|\[.*\]//g; s/>=/==/' > .venv-lowest/pins.txt
	grep -E '^(torch|triton)==' constraints.txt >> .venv-lowest/pins.txt
	.venv-lowest/bin/pip install --quiet --constraint .venv-lowest/pins.txt --editable '.[dev]'
	touch $@

.venv/installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --constraint constraints.txt --editable '.[dev]'
	touch $@
