PYTHON ?= python3
BIN := .venv/bin
# Tests start hundreds of processes, and each would compile the package again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test lint integration engines pythons clean

# Record a baseline, pass against it, then go red on a slowdown and on wrong answers.
demo: .venv/.product
	$(BIN)/python examples/demo.py

# One thread for torch, since the tests run side by side. They also wait, so four keep two cores busy.
test: lint
	OMP_NUM_THREADS=1 $(BIN)/pytest --engines=transformers -m "not (releases or program or slow)" -n 4 --dist worksteal

lint: .venv/.tools
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports

# Real servers, a browser, packaging and searches. `source .ci/programs` installs the programs that they need.
integration: .venv/.tools
	OMP_NUM_THREADS=1 $(BIN)/pytest --engines=transformers,sentence-transformers -m "(program or slow) and not releases" -n auto --maxprocesses=4

# The quantized engines and old releases of transformers, each in an environment of its own.
engines: .venv/.tools
	$(BIN)/tox run-parallel --parallel=2 --parallel-no-spinner -e current,legacy,releases

# The oldest Python with the oldest dependencies, and the newer Pythons. `make test` covers 3.11.
pythons: .venv/.tools
	$(BIN)/tox run -e oldest,py312,py313

clean:
	rm -rf .venv .tox

.venv/.product: pyproject.toml requirements/torch.txt
	test -x $(BIN)/pip || $(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet -r requirements/torch.txt -e ".[transformers]"
	touch $@

.venv/.tools: .venv/.product requirements/*.txt
	$(BIN)/pip install --quiet --no-compile -r requirements/dev.txt
	touch $@
