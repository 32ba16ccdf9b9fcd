PYTHON ?= python3
VENV ?= .venv
BIN = $(VENV)/bin
PIP = $(BIN)/python -m pip
READY = $(VENV)/.ready
export PATH := $(abspath $(BIN)):$(PATH)

# On a Gaudi machine the environment sees the system's packages, so Intel's torch stays in use. That includes pip,
# as Intel's images may lack ensurepip. A package that the system already has gets no command in $(BIN).
GAUDI = $(shell $(PYTHON) -c "import importlib.util as u; print('yes' if u.find_spec('habana_frameworks') else '')")
TORCH ?= torch==2.13.0

.PHONY: setup demo lint test test-slow test-lowest test-hpu coverage coverage-hpu sweep bench test-commands test-xla docs

setup: $(READY)

$(READY): pyproject.toml
	$(PYTHON) -m venv $(if $(GAUDI),--system-site-packages --without-pip) $(VENV)
	$(if $(GAUDI),,$(PIP) install --quiet "$(TORCH)")
	$(PIP) install --quiet --editable ".[$(if $(GAUDI),dev-gaudi,dev)]"
	touch $@

demo: $(READY)
	$(BIN)/gaudi-spawn --world_size 2 examples/demo.py

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

test: $(READY)
	$(BIN)/pytest --numprocesses 2 --durations=20 --device cpu
	$(BIN)/pytest --numprocesses 2 --durations=20 --device sim

test-slow: $(READY)
	$(PIP) install --quiet --no-deps --requirement tests/optimizers.txt
	$(BIN)/pytest --numprocesses 2 --durations=20 -m slow --device cpu
	$(BIN)/pytest --numprocesses 2 --durations=20 -m slow --device sim

test-hpu: $(READY)
	$(BIN)/python -m pytest --device hpu
	$(BIN)/python -m pytest -m slow --device hpu --ignore tests/regression
	$(BIN)/python -m pytest -m slow --device hpu tests/regression

# COMMANDS: a JSON list of optimum-habana's documented commands; tests/settings/test_documented_commands.py has the form.
test-commands: $(READY)
	DOCUMENTED_COMMANDS=$(abspath $(COMMANDS)) $(BIN)/pytest -m slow --device sim tests/settings/test_documented_commands.py

docs: $(READY)
	$(BIN)/python docs/generate.py

sweep: $(READY)
	$(BIN)/python -m tests.sweep.run

# DATA: JSON Lines files with instruction, input and output. Without it the benchmarks make their own rows.
# WORKERS: how many routes run at a time. Each needs a core and up to 10 GB.
bench: $(READY)
	$(PIP) install --quiet matplotlib
	$(BIN)/python benchmarks/balance.py $(DATA) --chart out/balance.svg; missed=$$?; \
	$(BIN)/python benchmarks/capacity.py || missed=1; \
	$(BIN)/python benchmarks/memory.py || missed=1; \
	$(BIN)/python benchmarks/work.py $(firstword $(DATA)) $(if $(WORKERS),--workers $(WORKERS)) --chart out/work.svg \
		&& exit $$missed

# The quick tests, with their ranks and subprocesses: these variables make every Python process measure itself.
MEASURED = COVERAGE_PROCESS_START=$(abspath pyproject.toml) COVERAGE_FILE=$(abspath .coverage)
coverage: $(READY)
	$(BIN)/coverage erase
	$(MEASURED) $(BIN)/pytest --numprocesses 2 --device cpu
	$(MEASURED) $(BIN)/pytest --numprocesses 2 --device sim
	$(BIN)/coverage combine --quiet
	$(BIN)/coverage report --skip-covered

coverage-hpu: $(READY)
	$(BIN)/pytest --device sim tests/devices tests/settings/test_gaudi_config.py --cov=optimum_gaudi --cov-report=
	$(BIN)/coverage report --fail-under=95 --include='*/devices/hpu*.py,*/fp8/attention.py,*/fp8/transformer_engine.py'

# torch_xla is tied to its torch, so it gets an environment of its own (about 7 GB). That also tests torch 2.9.
.venv-xla/.ready: pyproject.toml
	$(PYTHON) -m venv .venv-xla
	.venv-xla/bin/python -m pip install --quiet torch==2.9.0 torch-xla==2.9.0 pytest pytest-xdist --editable ".[examples]"
	touch $@

test-xla: .venv-xla/.ready
	.venv-xla/bin/pytest --device xla tests/xla
	.venv-xla/bin/pytest --device cpu --numprocesses 2

# The lowest versions that pyproject.toml admits, laid over the environment.
test-lowest: $(READY)
	$(PIP) install --quiet --upgrade --no-deps --target $(VENV)/lowest \
		$$(grep -oE '(transformers|accelerate|peft|trl)>=[0-9.]+' pyproject.toml | sed 's/>=/==/')
	PYTHONPATH=$(abspath $(VENV))/lowest $(BIN)/pytest --numprocesses 2
