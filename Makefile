PYTHON ?= python3
# XGBoost 3.4, the oracle for behaviour and the peer for speed, needs Python 3.12 or later.
ORACLE_PYTHON ?= python3.12
BIN := .venv/bin
ORACLE_BIN := .venv-oracle/bin
OLDER := .venv/older
FLOORS := .venv-floors
INTEGRATIONS := .venv-integrations
# Installs skip bytecode, so Python must be free to cache it for the few modules that are used.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test test-slow lint kernels test-oracle test-older test-integrations test-floors bench

demo: .venv/.installed
	$(BIN)/gradwood train examples/penguins.csv --target species --out penguins.gw

test: .venv/.dev-installed
	$(MAKE) -j2 lint kernels
	$(BIN)/pytest -q -n 2 --dist loadfile --no-loadscope-reorder -m "not slow" --ignore tests/integrations
	NUMBA_BOUNDSCHECK=0 $(BIN)/pytest -q -n 2 --dist loadfile tests/trees  # as users run the kernels

test-slow: .venv/.dev-installed
	$(BIN)/pytest -q -n 2 -m slow --ignore tests/integrations

# Or else both of the tests' processes would begin by compiling the same ones.
kernels: .venv/.dev-installed
	NUMBA_BOUNDSCHECK=1 $(BIN)/gradwood warmup

lint: .venv/.dev-installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

test-oracle: .venv-oracle/.installed
	$(ORACLE_BIN)/pytest -q -n 2 tests/metrics tests/trees tests/boost tests/xgb
	$(ORACLE_BIN)/pytest -q tests/cuda -k mock_driver  # this Python has a newer NumPy

# Older readers of the files that we write. Each goes in a folder that shadows the newer one.
test-older: .venv/.dev-installed $(addprefix $(OLDER)/,xgboost-cpu-2.1.4 xgboost-cpu-3.0.5 onnxruntime-1.22.1)
	PYTHONPATH=$(OLDER)/xgboost-cpu-2.1.4 $(BIN)/pytest -q tests/boost/test_older_xgboost.py
	PYTHONPATH=$(OLDER)/xgboost-cpu-3.0.5 $(BIN)/pytest -q tests/boost/test_older_xgboost.py
	PYTHONPATH=$(OLDER)/onnxruntime-1.22.1 $(BIN)/pytest -q tests/trees/test_onnx_graph.py

# The oldest release of each dependency that pyproject.toml admits. PyTorch's takes about 6 GB.
# pyreadstat is left out, because it needs a later narwhals, and so are workers, which refuse that PyTorch.
test-floors: $(FLOORS)/.installed
	$(FLOORS)/bin/pytest -q -n 2 --dist loadfile -m "not slow" --ignore tests/distributed \
		--ignore tests/integrations --ignore tests/tables/readers/test_declared.py

$(FLOORS)/.installed: pyproject.toml
	$(PYTHON) -m venv --clear $(FLOORS)
	sed -n '/^dependencies/,/^sklearn/p' $< | grep -o '"[a-z0-9-]*>=[0-9.]*' | tr -d '"' | sed 's/>=/==/' > $(FLOORS)/floors.txt
	$(FLOORS)/bin/pip install -q --no-compile -r $(FLOORS)/floors.txt -e '.[graphviz,onnx,plot,serve]' \
		onnxruntime openpyxl pandas polars pytest pytest-xdist scipy xgboost-cpu
	touch $@

test-integrations: $(INTEGRATIONS)/.installed
	$(INTEGRATIONS)/bin/python -m pytest -q -n 2 --dist loadfile tests/integrations

# It borrows the packages of .venv, and installs only what is missing or must differ.
$(INTEGRATIONS)/.installed: .venv/.dev-installed
	$(BIN)/python -m venv $(INTEGRATIONS)
	realpath .venv/lib/*/site-packages > "$$(echo $(INTEGRATIONS)/lib/*/site-packages)/dev.pth"
	$(INTEGRATIONS)/bin/pip install -q --no-compile -e '.[integrations]'
	$(INTEGRATIONS)/bin/pip install -q --no-compile --no-deps --ignore-installed uvicorn  # MLflow runs its script
	touch $@

$(OLDER)/xgboost-cpu-%: | $(BIN)/python
	$(BIN)/pip install -q --no-compile --no-deps --target $@ xgboost-cpu==$*

$(OLDER)/onnxruntime-%: | $(BIN)/python
	$(BIN)/pip install -q --no-compile --no-deps --target $@ onnxruntime==$*

bench: .venv-oracle/.installed
	$(ORACLE_BIN)/pip install -q --no-compile -e '.[bench-peers]'
	$(ORACLE_BIN)/python benchmarks/trees.py

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/.installed: pyproject.toml | $(BIN)/python
	$(BIN)/pip install -q -e .
	touch $@

.venv/.dev-installed: pyproject.toml | $(BIN)/python
	$(BIN)/pip install -q --no-compile -e '.[dev]'
	touch $@

.venv-oracle/.installed: pyproject.toml
	test -d .venv-oracle || $(ORACLE_PYTHON) -m venv .venv-oracle
	$(ORACLE_BIN)/pip install -q --no-compile -e '.[bench,cuda]'
	touch $@
