PYTHON ?= python3
PYTHONS ?= $(PYTHON)
DRIVERS ?= pocl rusticl intel
BIN := .venv/bin
PYTEST := $(BIN)/python -m pytest --numprocesses auto --dist worksteal

.PHONY: demo test test-exhaustive test-simulator test-drivers test-arm test-cluster test-install test-windows fuzz soak interrupts lint bench gemm conformance gpu

# MODEL reaches the shell unexpanded, through the environment, so any file name is safe.
demo: export MODEL_PATH := $(value MODEL)
demo: .venv/has-demo
ifdef MODEL
	@$(BIN)/flowengine bench -- "$$MODEL_PATH"
	@$(BIN)/flowengine inspect --html report.html -- "$$MODEL_PATH"
else
	@$(BIN)/python examples/nearest_sentence.py
endif

test: .venv/has-test
	$(PYTEST) -m "not exhaustive" $(ARGS)

test-exhaustive: .venv/has-test
	$(PYTEST) -m exhaustive $(ARGS)

test-simulator: .venv/has-test
	$(PYTEST) tests/simulator/test_oclgrind.py $(ARGS)

# With CI set, a driver that does not open is a failure, and not a skip.
test-drivers: $(addprefix test-driver-,$(DRIVERS))

test-driver-%: .venv/has-test
	CI=true PYTHON=$(BIN)/python tests/drivers/with-driver $* $(PYTEST) -m "opencl and not exhaustive" $(ARGS)

test-arm: .venv/has-test .venv/has-arm
	FLOWENGINE_TEST_ARM_ROOT=$(CURDIR)/.venv/arm $(PYTEST) tests/arm/test_emulated.py $(ARGS)

test-cluster: .venv/has-test .venv/has-cluster
	tests/cluster/isolated $(BIN)/python -m pytest tests/cluster/test_ray.py $(ARGS)

# The libraries get an environment of their own. ONNX Runtime is not in it, but in a folder beside it.
CLIENTS := .venv/clients
IN_CLIENTS := FLOWENGINE_TEST_ONNXRUNTIME=$(CURDIR)/$(CLIENTS)-onnxruntime $(CLIENTS)/bin/python

.PHONY: test-clients bench-clients
test-clients: $(CLIENTS)/is-ready
	$(IN_CLIENTS) -m pytest --noconftest tests/clients/test_libraries.py $(ARGS)

bench-clients: $(CLIENTS)/is-ready
	$(IN_CLIENTS) -m benchmarks.clients $(ARGS)

$(CLIENTS)/is-ready: pyproject.toml
	@echo "Installing flowengine[clients] into $(CLIENTS)"
	@$(PYTHON) -m venv $(CLIENTS)
	@$(CLIENTS)/bin/python -m pip install --quiet --editable '.[clients]'
	@$(CLIENTS)/bin/python -m pip uninstall --quiet --yes onnxruntime
	@$(CLIENTS)/bin/python -m pip install --quiet --no-deps --upgrade --target $(CLIENTS)-onnxruntime onnxruntime
	@touch $@

test-install: .venv/has-test
	$(BIN)/python -m tests.system.installation $(PYTHONS)

test-windows:
	PYTHON=$(PYTHON) tests/system/wine $(ARGS)

fuzz: .venv/has-test
	$(BIN)/python -m tests.system.fuzz onnx tflite $(ARGS)

soak: .venv/has-test
	$(BIN)/python -m tests.system.soak $(ARGS)

interrupts: .venv/has-test
	$(BIN)/python -m tests.system.interrupts $(ARGS)

lint: .venv/has-lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy flowengine pytest_flowengine.py
	$(BIN)/lint-imports

bench: .venv/has-bench .venv/has-pocl .venv/has-openvino
	$(BIN)/python -m benchmarks $(ARGS)

gemm: .venv/has-test .venv/has-pocl
	$(BIN)/python -m benchmarks.gemm $(ARGS)

conformance: .venv/has-test .venv/has-pocl
	$(BIN)/python -m benchmarks.conformance $(ARGS)

gpu: .venv/has-openvino .venv/has-bench .venv/has-test
	FLOWENGINE_TEST_DOWNLOADS=1 $(BIN)/python -m benchmarks.gpu

.PHONY: gpu-kernels
gpu-kernels: .venv/has-bench .venv/has-test .venv/has-gpu-compilers
	$(BIN)/python -m benchmarks.gpu_kernels --compilers .venv/gpu-compilers $(ARGS)

# Debian 12's packages are only unpacked, so Intel's driver is not registered with the system.
GPU_COMPILERS := intel-opencl-icd libigc1 libigdfcl1 libigdgmm12 libopencl-clang14 libllvmspirvlib14 \
	libllvm14 libclang-cpp14 clang-15 libclang-common-15-dev libclang-cpp15 libllvm15 libclc-15 \
	libedit2 libxml2 libz3-4
.venv/has-gpu-compilers: | $(BIN)/pip
	rm -rf .venv/gpu-compilers && mkdir .venv/gpu-compilers
	cd .venv/gpu-compilers && apt-get download -qq $(GPU_COMPILERS) && \
		for package in *.deb; do dpkg --extract $$package . && rm $$package || exit; done
	$(BIN)/python -m pip install --quiet --no-deps --target .venv/gpu-compilers \
		'nvidia-cuda-nvcc==13.*' 'nvidia-cuda-nvdisasm==13.*'
	@touch $@

# Its dependencies are NumPy, and a package that sends telemetry.
.venv/has-openvino: | $(BIN)/pip
	@$(BIN)/python -m pip install --quiet --no-deps openvino
	@touch $@

.venv/has-arm: pyproject.toml tests/arm/install | $(BIN)/pip
	@echo "Installing an aarch64 Python into .venv/arm"
	@tests/arm/install $(BIN)/python .venv/arm
	@touch $@

.venv/has-%: pyproject.toml | $(BIN)/pip
	@echo "Installing flowengine[$*] into .venv"
	@$(BIN)/python -m pip install --quiet --editable '.[$*]'
	@touch $@

$(BIN)/pip:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "flowengine needs Python 3.11 or later: try make PYTHON=python3.11")'
	$(PYTHON) -m venv .venv
