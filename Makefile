PYTHON ?= python3
BIN := .venv/bin
READY := .venv/.ready

.PHONY: install demo test kills slurm hosts lint docs notebook benchmark

install: $(READY)

$(READY): pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet --constraint constraints.txt --editable '.[dev]'
	touch $@

demo: $(READY)
	$(BIN)/skyscat demo --overwrite

test: $(READY)
	$(BIN)/python -m pytest --numprocesses 2 --dist worksteal

# These need root and Debian's iproute2. slurm also needs slurm-wlm, libopenmpi3 and libpmix-dev.
slurm hosts: $(READY)
	PATH="$(abspath $(BIN)):$$PATH" cluster/two_hosts.sh python -m pytest cluster/test_$@.py

kills: $(READY)
	SKYSCAT_KILLS=200 $(BIN)/python -m pytest tests/work/test_endings.py

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

docs: $(READY)
	$(BIN)/mkdocs build --strict

notebook: $(READY)
	$(BIN)/python scripts/notebook.py

benchmark: $(READY)
	$(BIN)/python benchmarks/speed $(SECTIONS)
