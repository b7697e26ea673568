PYTHON ?= python3

.PHONY: demo test lint engines

# The real loop and the shipped model on a simulated host: no root, Docker or torch.
demo: .venv-demo/installed
	.venv-demo/bin/evrm demo

# Lint, types and all tests. The real-engine tests run as root, and are skipped otherwise.
test: lint
	.venv/bin/pytest --durations=15

lint: .venv/installed
	.venv/bin/ruff check .
	.venv/bin/ruff format --check .
	.venv/bin/mypy

engines:
	.ci/engines

.venv-demo/installed: pyproject.toml
	$(PYTHON) -m venv .venv-demo
	.venv-demo/bin/pip install --quiet --editable .
	touch $@

# The libvirt binding is compiled, so without libvirt's headers it is left out.
.venv/installed: pyproject.toml | engines
	$(PYTHON) -m venv .venv
	.venv/bin/pip install --quiet --editable ".[dev$$(pkg-config --exists libvirt && echo ,kvm)]"
	touch $@
