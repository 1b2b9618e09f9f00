# Every target sets up what it needs, in .venv/ and .tools/.

export PYTHON ?= python3
BIN := .venv/bin
PIP := $(BIN)/pip --quiet --disable-pip-version-check
NPM := npm install --no-save --no-package-lock --no-audit --no-fund --ignore-scripts --loglevel=error
EXTRAS = $(shell $(BIN)/python -c 'import tomllib; \
	print(*tomllib.load(open("pyproject.toml", "rb"))["project"]["optional-dependencies"], sep=",")')

AZURITE := .tools/azurite/node_modules/.bin/azurite-blob
AZCOPY := .tools/azcopy/node_modules/@azure-tools/azcopy-linux/dist/bin/azcopy_linux_amd64
MODEL := .tools/minilm/model.safetensors
RCLONE := $(if $(shell command -v micromamba),.tools/rclone/bin/rclone)

.PHONY: help bytecode demo docs lint test test-lowest test-azure test-gpu bench bench-tools test-packages bench-packages
.NOTPARALLEL:

help:
	@echo 'make demo    stage a subset from the built-in simulator'
	@echo 'make docs    regenerate the command reference and the picture of a run'
	@echo 'make lint    check style, types and the direction of imports'
	@echo 'make test    lint, then run the tests (ARGS="-k mount" goes to pytest)'
	@echo 'make test-lowest   test Entra and uploads with the oldest dependencies allowed'
	@echo 'make test-azure    test against the real container in STAGER_TEST_AZURE_URL'
	@echo 'make test-gpu      test loading weights onto a GPU'
	@echo 'make bench   race stager against its peers (ARGS="--rounds 3" goes to bench)'

demo: .venv/.core
	$(BIN)/stager demo

docs: .venv/.core
	$(BIN)/python scripts/command_reference.py > docs/commands.md
	scripts/isolated $(BIN)/python scripts/run_picture.py > docs/run.svg

lint: .venv/.dev
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports

test: lint bytecode $(AZURITE) $(MODEL)
	scripts/isolated $(BIN)/pytest -n 4 --dist worksteal $(ARGS)

# With PYTHON=python3.15 RESOLUTION=highest, it tries a new Python instead.
RESOLUTION := lowest-direct
LOWEST := .tools/lowest/bin
test-lowest: $(AZURITE)
	$(PYTHON) -m venv --clear .tools/lowest
	$(LOWEST)/pip --quiet --disable-pip-version-check install uv
	$(LOWEST)/uv pip install --quiet --python $(LOWEST)/python --resolution $(RESOLUTION) --editable .
	$(LOWEST)/uv pip install --quiet --python $(LOWEST)/python hypothesis pytest pytest-timeout
	scripts/isolated $(LOWEST)/pytest -k 'not hugging_face' tests/publishing/test_upload.py tests/publishing/test_writers.py \
		tests/publishing/test_publish.py tests/storage/test_chained.py tests/storage/test_credentials.py \
		tests/storage/test_entra.py $(ARGS)

# Not isolated, since it is meant to reach Azure.
test-azure: .venv/.dev
	$(BIN)/pytest --tb=short --noconftest tests/acceptance $(ARGS)

test-gpu: .venv/.dev
	scripts/isolated $(BIN)/pytest tests/gpu $(ARGS)

bench: bench-tools bytecode
	scripts/isolated $(BIN)/python -m bench $(ARGS)

# As pip leaves an installed package, also where PYTHONDONTWRITEBYTECODE is set.
bytecode: .venv/.core
	$(BIN)/python -m compileall -q stager

bench-tools: bench-packages .venv/.dev .venv/.bench $(AZCOPY) $(RCLONE)

test-packages bench-packages: %-packages:
	@scripts/install-system-packages $*

$(BIN)/pip:
	@$(PYTHON) -c 'import sys; sys.version_info >= (3, 11) or sys.exit( \
		"stager needs Python 3.11 or later. Name one: make PYTHON=python3.12 $(MAKECMDGOALS)")'
	@scripts/install-system-packages core
	$(PYTHON) -m venv .venv

.venv/.core: pyproject.toml | $(BIN)/pip
	$(PIP) install --editable .
	@touch $@

# One resolution for the extras and the group, so that the group's pins hold for both.
.venv/.dev: pyproject.toml | $(BIN)/pip test-packages
	$(PIP) install 'pip>=25.1'
	$(PIP) install --editable '.[$(EXTRAS)]' --group dev
	@touch $@ .venv/.core

.venv/.bench: bench/requirements.txt | $(BIN)/pip
	$(PIP) install --requirement $<
	$(PIP) install --no-deps azstoragetorch==0.2.0  # its own pins would downgrade the Azure SDK
	@touch $@

$(AZURITE): | test-packages
	$(NPM) --prefix .tools/azurite azurite@3.35.0

# A real model, of 90 MB, for the guide to loading weights.
$(MODEL): | .venv/.dev
	$(BIN)/python -c 'import huggingface_hub; huggingface_hub.snapshot_download( \
		"sentence-transformers/all-MiniLM-L6-v2", local_dir="$(@D)", \
		allow_patterns=["config.json", "$(@F)"])'

$(AZCOPY): | bench-packages
	$(NPM) --prefix .tools/azcopy @azure-tools/azcopy-linux
	chmod +x $@

.tools/rclone/bin/rclone:
	micromamba create --quiet --yes --prefix $(CURDIR)/.tools/rclone --channel conda-forge rclone
