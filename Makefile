PYTHON ?= python3

# torch_xla has wheels for Linux on x86-64, up to Python 3.13.
XLA := $(shell $(PYTHON) -c "import platform, sys; \
	print(',xla' * ((sys.platform, platform.machine()) == ('linux', 'x86_64') and sys.version_info < (3, 14)))")
PYTEST := -m pytest -n 2 --dist loadscope

.PHONY: demo test test-fast lint test-latest hardware-check install

demo: install
	.venv/bin/python train.py

test: install lint
	.venv/bin/python $(PYTEST)

# The promise itself: the same batches, losses and bits on any layout and after a kill, and what earlier releases stored.
FAST := tests/tasks/test_layouts.py tests/train/test_step.py tests/train/test_observers.py tests/train/test_released.py \
	tests/data/test_golden.py tests/data/test_loader.py tests/data/test_order.py tests/model/test_keying.py \
	tests/tasks/test_built_in.py tests/config tests/test_imports.py

test-fast: install
	.venv/bin/ruff check
	.venv/bin/python $(PYTEST) $(FAST)

lint: install
	.venv/bin/ruff check
	.venv/bin/ruff format --check
	.venv/bin/mypy

# The CPU tests on a newer torch than torch_xla allows; the golden hashes in them tie the two together.
test-latest: .venv-latest/installed
	.venv-latest/bin/python $(PYTEST)

# With this Python if it has xbench's dependencies and pytest, since a GPU or TPU machine has its own torch.
hardware-check:
	@if $(PYTHON) -c "import pytest, xbench.train.fit" 2> /dev/null; then $(PYTHON) scripts/hardware_check.py; \
	else $(MAKE) --no-print-directory --silent install && .venv/bin/python scripts/hardware_check.py; fi

install: .venv/installed

.venv/installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	.venv/bin/python -m pip install --quiet --constraint constraints.txt --editable ".[dev$(XLA)]"
	touch $@

.venv-latest/installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv-latest
	grep -v -E '^(torch|triton|nvidia|setuptools)' constraints.txt > .venv-latest/constraints.txt
	.venv-latest/bin/python -m pip install --quiet --constraint .venv-latest/constraints.txt \
		torch==2.14.1 torchvision==0.29.1 --editable ".[dev]"
	touch $@
