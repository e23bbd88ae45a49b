PYTHON ?= python3
BIN := .venv/bin
UV_VERSION := 0.14.1
# uv finds or downloads the interpreter that .python-version names. Where uv is not installed, .venv-uv gets a copy.
UV := $(or $(shell command -v uv),.venv-uv/bin/uv)
# tensorrt_rtx runs on RTX cards, and builds without a GPU. Other GPUs get the full TensorRT.
GPU_CAPABILITY := $(shell nvidia-smi --query-gpu=compute_cap --format=csv,noheader 2>/dev/null | grep -m1 -E '^[0-9]+\.[0-9]+$$')
TENSORRT ?= $(if $(filter-out 7.5 8.0 8.6 8.9 12.0 12.1,$(GPU_CAPABILITY)),tensorrt,rtx)
PYTHON_312_ENVIRONMENTS := $(if $(filter Linux-x86_64,$(shell uname -s)-$(shell uname -m)),.venv-gpu-host/ready .venv-triton-server/ready)
require_python = $(UV) python find --quiet --no-project $(1) >/dev/null || UV_HTTP_RETRIES=0 $(UV) python install --no-bin $(1) \
	|| { echo "Python $(1) is not installed, and uv could not download it. Install it from python.org, then run make again." >&2; exit 1; }

.PHONY: demo test test-full lint lock gpu-bundle gpu-check environment

demo: environment
	$(BIN)/errnet-trt deploy

test: environment
	$(BIN)/python -m pytest -m 'not full' --numprocesses auto --maxprocesses 4 --dist loadfile

test-full: environment $(PYTHON_312_ENVIRONMENTS)
	$(BIN)/python -m pytest -m full

lint: environment
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

lock: $(UV)
	$(UV) lock $(ARGS)
	for input in requirements/*.in; do \
		$(UV) pip compile --quiet --no-header --no-annotate --python-version 3.12 --python-platform x86_64-manylinux_2_35 \
			$$(case $$input in */bundle-*) echo --no-deps;; esac) $(ARGS) $$input --output-file $${input%.in}.txt || exit; \
	done

gpu-bundle: environment
	$(BIN)/python -m scripts.gpu_bundle pack .gpu-bundle $(ARGS)

# With no .venv it installs nothing, so that it also runs from a bare source tree on a host with no network.
gpu-check: $(if $(wildcard $(BIN)/python),environment)
	$(if $(wildcard $(BIN)/python),$(BIN)/python,$(PYTHON)) -m bench.gpu_check $(ARGS)

environment: $(UV)
	@$(call require_python,$(shell cat .python-version))
	@$(UV) sync --locked --extra $(TENSORRT)

.venv-%/ready: requirements/%.txt | $(UV)
	@$(call require_python,3.12)
	$(UV) venv --quiet --clear --no-project --python 3.12 $(@D)
	$(UV) pip sync --quiet --python $(@D) $<
	echo "$(CURDIR)" > $(@D)/lib/python3.12/site-packages/errnet_trt.pth
	touch $@

# From another directory, because here pyenv's python3 obeys .python-version, and fails if that version is missing.
.venv-uv/bin/uv:
	@cd / && $(PYTHON) -m venv --clear "$(CURDIR)/.venv-uv" && "$(CURDIR)/.venv-uv/bin/pip" install --quiet uv==$(UV_VERSION) \
		|| { echo "uv could not be installed with $(PYTHON). Install it from docs.astral.sh/uv, then run make again." >&2; exit 1; }
