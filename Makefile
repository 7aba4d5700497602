PYTHON ?= python3
VENV ?= .venv
# A version, or anything else that pip takes: TORCH='torch==2.9.1 --index-url URL'
TORCH ?= 2.13.0
# A folder of wheels, for a GPU machine with no internet. `make wheels` fills it.
WHEELS ?= $(wildcard wheels)
# What `make test-gpu` installs. The runtimes take gigabytes, so `make wheels` leaves them out.
GPU_EXTRAS ?= audio torchao $(if $(WHEELS),,hf onnxruntime-gpu tensorrt ctranslate2)
# Those of `make test-gpu`, each a file of tests/gpu that takes a few minutes.
STAGES ?= basics modes sweep memory nvml runtimes exports scripts training generation
# The stages `scripts`, `training` and `generation` have several.
GPU_TESTS = $(patsubst %,tests/gpu/test_%.py,$(subst generation,generation*,$(subst training,training_*,$(subst scripts,script_*,$(STAGES)))))
COMMA := ,
# torchao does not import beside torch 2.9.
TORCHAO := $(if $(filter 2.9.%,$(TORCH)),,torchao$(COMMA))
ARGS ?=
# The file to which `make test-gpu` adds what it measured.
FIGURES ?= gpu-figures.jsonl

BIN := $(VENV)/bin
TORCH_REQUIREMENT := $(if $(shell echo '$(TORCH)' | grep '^[0-9]'),torch==$(TORCH),$(TORCH))
INSTALLED := $(VENV)/.installed-$(shell echo '$(TORCH)' | cksum | cut -d' ' -f1)
TESTABLE := $(VENV)/.testable
GPU_PACKAGES := .venv-gpu
OPTIMUM := .venv-optimum
INTEL := .venv-intel
PYTEST_ON_EACH_CORE := $(BIN)/python -m pytest -n auto --dist loadgroup

.PHONY: run test lint bench bench-accuracy bench-generation bench-memory bench-scripts bench-runtimes bench-training bench-tuning docs install test-all test-extras test-gpu test-quick test-slow test-slurm test-stress wheels

# A small sweep, the parquet file that it leaves, and its first experiment once more.
run: $(INSTALLED)
	$(BIN)/bench-runner -m model=resnet18 chunk_size=64 suite=inference batch_size=1,8 optimize=default,channels_last timing.budget_s=3 $(ARGS)
	ls -l outputs/results.parquet
	$(BIN)/bench-runner reproduce $$($(BIN)/bench-runner show --limit 1 --columns signature --format csv | tail -n 1)

test: $(TESTABLE)
	$(PYTEST_ON_EACH_CORE) -m 'not (slow or benchmark or stress)' $(ARGS)

test-slow: $(TESTABLE)
	$(PYTEST_ON_EACH_CORE) -m 'slow and not (benchmark or stress)' $(ARGS)

test-all: $(TESTABLE)
	$(PYTEST_ON_EACH_CORE) $(ARGS)

test-quick: $(TESTABLE)
	$(PYTEST_ON_EACH_CORE) -m 'quick and not slow' $(ARGS)

test-stress: $(TESTABLE)
	$(BIN)/python -m pytest -m stress -s tests/stress $(ARGS)

# Both start throwaway SLURM clusters, which need root and Debian.
test-slurm: $(TESTABLE)
	TEST_CLUSTER=required $(PYTEST_ON_EACH_CORE) -m 'slurm and not benchmark' tests/slurm $(ARGS)

bench-accuracy: $(TESTABLE)
	TEST_CLUSTER=wanted $(BIN)/python -m pytest -m benchmark -s tests/bench/accuracy $(ARGS)

bench-memory: $(TESTABLE)
	$(BIN)/python -m pytest -m benchmark --tb=short tests/bench/memory $(ARGS)

bench-scripts: $(TESTABLE)
	$(BIN)/python -m pytest -m benchmark --tb=short tests/bench/profiling tests/bench/scripts $(ARGS)

bench-training: $(TESTABLE)
	$(BIN)/python -m pytest -m benchmark --tb=short tests/bench/training $(ARGS)

# With bytecode, as an installed package has it.
bench: $(TESTABLE) $(OPTIMUM)/.installed
	$(BIN)/python -m compileall -q bench_runner
	$(BIN)/python -m pytest -m benchmark --tb=short tests/bench/targets $(ARGS)

$(OPTIMUM)/.installed:
	$(PYTHON) -m venv $(OPTIMUM)
	$(OPTIMUM)/bin/python -m pip install --quiet $(TORCH_REQUIREMENT)
	$(OPTIMUM)/bin/python -m pip install --quiet optimum-benchmark==0.6.0 'transformers<5' datasets==4.1.1 \
		'huggingface-hub<1' 'accelerate<1.11' 'pyarrow<22'
	touch $@

bench-runtimes: $(TESTABLE) $(INTEL)/.installed
	$(BIN)/python -m pytest -m benchmark --tb=short tests/bench/runtimes $(ARGS)

bench-tuning: $(TESTABLE) $(INTEL)/.installed
	$(BIN)/python -m pytest -m benchmark --tb=short tests/bench/tuning $(ARGS)

bench-generation: $(TESTABLE) $(INTEL)/.installed
	$(BIN)/python -m pytest -m benchmark --tb=short tests/bench/generation $(ARGS)

$(INTEL)/.installed:
	$(PYTHON) -m venv $(INTEL)
	$(INTEL)/bin/python -m pip install --quiet $(TORCH_REQUIREMENT)
	$(INTEL)/bin/python -m pip install --quiet $(TORCH_REQUIREMENT) optimum-intel openvino nncf datasets pillow faster-whisper
	$(INTEL)/bin/python -m pip uninstall --quiet --yes torchvision  # It is not used, and loads only beside its own torch.
	touch $@

lint: $(TESTABLE)
	$(BIN)/python -m pip install --quiet -e '.[lint]'
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

docs: $(INSTALLED)
	$(BIN)/python -m pip install --quiet -e '.[docs]'
	$(BIN)/python docs/generate.py
	$(BIN)/mkdocs build --strict

install: $(INSTALLED)

# torch goes first, or the packages that depend on it would choose their own build.
$(INSTALLED): pyproject.toml
	@$(PYTHON) -c 'import sys; sys.version_info >= (3, 11) or sys.exit("bench-runner needs Python 3.11 or later. Try: make PYTHON=python3.11")'
	test -x $(BIN)/python || $(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet $(TORCH_REQUIREMENT)
	$(BIN)/python -m pip install --quiet -e '.[demucs,audio,image,hdf5,onnxruntime]'
	rm -f $(VENV)/.installed-*
	touch $@

$(TESTABLE): $(INSTALLED)
	$(BIN)/python -m pip install --quiet -e '.[demucs,audio,image,hdf5,msst,hf,onnxruntime,openvino,ctranslate2,$(TORCHAO)test]' $(MORE_PACKAGES)
	$(BIN)/python -m pip install --quiet --no-deps msst==0.1.0
	touch $@

# The whole suite in a second environment of about 7 GB, with the oldest supported torch and what is built against it.
test-extras:
	$(MAKE) test-all VENV=.venv-extras TORCH=2.9.1 \
		MORE_PACKAGES='torch==2.9.1 torchvision==0.24.1 torchaudio==2.9.* timm openunmix pytorch-lightning wandb mlflow-skinny'

# Uses the machine's own Python and torch, and puts what they lack into a folder of its own.
test-gpu:
	@$(PYTHON) -c 'import sys, torch; torch.cuda.is_available() or sys.exit(f"torch {torch.__version__} sees no GPU.")'
	EXTRAS='$(GPU_EXTRAS)' $(PYTHON) tests/install_missing.py $(GPU_PACKAGES) $(WHEELS)
	GPU_FIGURES=$(abspath $(FIGURES)) PYTHONPATH=$(CURDIR):$(CURDIR)/$(GPU_PACKAGES) \
		$(PYTHON) -m pytest -m gpu --continue-on-collection-errors --tb=short --durations=5 $(GPU_TESTS) $(ARGS)

# The packages that a PyTorch image seldom has. FOR_PYTHON is the GPU machine's version.
FOR_PYTHON ?= 3.12
wheels: $(INSTALLED)
	$(BIN)/python -m pip wheel --quiet --no-deps --wheel-dir wheels hydra-core==1.3.* omegaconf==2.3.* antlr4-python3-runtime==4.9.*
	$(BIN)/python -m pip download --quiet --dest wheels --only-binary :all: --python-version $(FOR_PYTHON) \
		beautifulsoup4 nvidia-ml-py plotly psutil pydantic pytest pyyaml rich soundfile submitit torchao $(MORE_WHEELS)
