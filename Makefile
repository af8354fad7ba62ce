PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo test test-fast lint reference gpu installs

demo: .venv/installed
	$(BIN)/redcube demo

test: .venv/dev-installed
	OMP_NUM_THREADS=1 $(BIN)/pytest -n 2 --dist loadfile

test-fast: .venv/dev-installed
	OMP_NUM_THREADS=1 $(BIN)/pytest -n 2 --dist loadfile -m "not slow"

reference: .venv/installed
	$(BIN)/python scripts/generate_reference.py > docs/reference.md

lint: .venv/dev-installed
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports

# Everything that needs a GPU, in one call. It uses $(PYTHON), which must have a CUDA build of torch.
gpu:
	$(PYTHON) -m pytest -m cuda tests/runtime/test_devices.py
	$(PYTHON) -m redcube bench --device cuda

# Two clean installs outside the checkout, of a wheel and of the last commit. Each runs the demo.
installs:
	set -e; scratch=$$(mktemp -d); trap 'rm -rf "$$scratch"' EXIT; cd "$$scratch"; \
	$(PYTHON) -m pip wheel --quiet --no-deps "$(CURDIR)"; \
	for source in "$$scratch"/redcube-*.whl "git+file://$(CURDIR)"; do \
		rm -rf env out; $(PYTHON) -m venv env; \
		env/bin/pip install --quiet -c "$(CURDIR)/constraints.txt" "$$source"; \
		env/bin/redcube demo; \
	done

.venv/installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet -c constraints.txt -e .
	touch $@

.venv/dev-installed: .venv/installed
	$(BIN)/pip install --quiet -c constraints.txt -e ".[dev]"
	touch $@
