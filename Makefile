PYTHON ?= python3
BIN := .venv/bin

.PHONY: install demo test lint contract bench

install: .venv/.installed

.venv/.installed: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --editable '.[dev]'
	touch $@

demo: install
	$(BIN)/hdarts demo

test: install
	$(BIN)/pytest --numprocesses=2

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# timm's own model tests, from the source archive of the installed release.
contract: install
	set -e; directory=$$(mktemp -d); trap 'rm -rf "$$directory"' EXIT; \
	version=$$($(BIN)/python -c 'from importlib.metadata import version; print(version("timm"))'); \
	$(BIN)/pip download --quiet --no-deps --no-binary timm --dest "$$directory" "timm==$$version"; \
	tar -xzf "$$directory"/timm-*.tar.gz -C "$$directory"; \
	cp "$$directory"/timm-*/tests/test_models.py "$$directory"; \
	OMP_NUM_THREADS=1 $(BIN)/python -m pytest -p tests.timm_contract --numprocesses=2 --disable-warnings "$$directory/test_models.py"

# Without its dependencies, OpenVINO lacks the package that sends usage data on import.
bench: install
	$(BIN)/python -m pip install --quiet --no-deps 'openvino>=2025.0'
	$(BIN)/python -m benchmarks $(SECTIONS)
