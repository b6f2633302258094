PYTHON ?= python3
# Point BIN at an environment that has everything to work without a network, as in `make gpu-check BIN=...`.
BIN ?= .venv/bin
READY := $(if $(filter .venv/bin,$(BIN)),.venv/.built)
NATIVE := pyproject.toml CMakeLists.txt $(shell find csrc -type f)
RUN ?= build/bench.json
$(shell mkdir -p build)
QUICK := not (sampler or poisson or batch or mlp-ensemble or nequip or ani or fno or resnet or film or dit or float64 or 256x256 or 000)
SLOW := unet or transformer or burgers or mace or 2560 or 8192
# AVX2 has to be asked of torch, oneDNN and MKL one by one.
BUILDS := '' 'ATEN_CPU_CAPABILITY=avx2 ONEDNN_MAX_CPU_ISA=AVX2 MKL_ENABLE_INSTRUCTIONS=AVX2' FUSEVAL_BACKEND=torch

.PHONY: demo test test-simulated lint bench bench-counts bench-check bench-smoke bench-wide bench-publish bench-models gpu-check sanitize test-integrations dist

demo: $(READY)
	$(BIN)/fuseval demo

# Idle OpenMP threads must sleep, or they would take the core of the other process.
test: export OMP_WAIT_POLICY = passive
test: $(READY)
	$(BIN)/python -m pytest -q -n 2 --dist loadfile
	$(BIN)/python -m pytest -q -n 2 --simulated tests/runtime/test_gpu*.py

# Every test that a GPU would run, on the simulated device.
test-simulated: $(READY)
	$(BIN)/python -m pytest -q --simulated -m gpu

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

.venv/.tools: requirements-dev.txt
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 14) and "The pinned packages need Python 3.14 or newer: pass PYTHON=.")'
	$(PYTHON) -m venv .venv
	.venv/bin/pip install -q -c $< pybind11 scikit_build_core
	touch $@

.venv/.installed: .venv/.tools
	.venv/bin/pip install -q -r requirements-dev.txt
	touch $@

# It needs no torch, so `make -j2` builds it while the rest is installed.
.venv/.compiled: .venv/.tools $(NATIVE)
	.venv/bin/pip install -q --no-build-isolation --no-deps -C build-dir=build/dev -e .
	touch $@

.venv/.built: .venv/.installed .venv/.compiled
	.venv/bin/fuseval info --require cpp
	touch $@

bench-counts: $(READY)
	$(BIN)/python benchmarks/counts.py

# The runtimes that flows are raced against. OpenVINO goes without its telemetry package.
.venv/.runtimes: .venv/.installed
	.venv/bin/pip install -q onnx==1.24.0 onnxruntime==1.32.0
	.venv/bin/pip install -q --no-deps openvino==2026.5.1
	touch $@

bench: $(READY) $(READY:.built=.runtimes) bench-counts
	$(BIN)/python -m pytest -q benchmarks -m 'not (wide or published)' --compiled --benchmark-autosave --benchmark-json $(RUN)

bench-publish: $(READY)
	$(BIN)/python benchmarks/results.py publish $(RUN)

bench-check: $(READY) bench-counts
	$(BIN)/python -m pytest -q benchmarks -m 'not (wide or published)' -k '$(QUICK) and not command' --seconds 1.5 --benchmark-quiet \
		--benchmark-json build/check.json
	$(BIN)/python benchmarks/results.py check build/check.json

bench-wide: $(READY)
	for build in $(BUILDS); do \
		echo "Build: $${build:-default}"; \
		env $$build $(BIN)/python -m pytest -q benchmarks -m wide --seconds 0.5 --benchmark-quiet \
			--benchmark-json build/wide.json && $(BIN)/python benchmarks/results.py show build/wide.json || exit 1; \
	done

bench-smoke: $(READY)
	$(BIN)/python -m pytest -q benchmarks -m 'not published' -k '$(QUICK) and not ($(SLOW))' --benchmark-disable

gpu-check: $(READY)
	bash tests/gpu-check.sh $(BIN)

# For each instruction set that this processor has.
# The instrumented build goes to a folder of its own, which comes before the editable one on the path.
sanitize: $(READY)
	rm -rf build/sanitized
	$(BIN)/pip install -q --no-build-isolation --no-deps --target build/sanitized -C build-dir=build/sanitize \
		-C cmake.define.FUSEVAL_SANITIZE=ON -C cmake.define.FUSEVAL_CUDA=OFF .
	export PYTHONPATH=build/sanitized:$$($(BIN)/python -c 'import site; print(site.getsitepackages()[0])') \
		LD_PRELOAD="$$(c++ -print-file-name=libasan.so) $$(c++ -print-file-name=libstdc++.so)" ASAN_OPTIONS=detect_leaks=0; \
	$(BIN)/python -S -c 'import fuseval._C as c; assert "sanitized" in c.__file__' && \
	for capability in $$(grep -o -m1 -E 'avx512|avx2' /proc/cpuinfo | sort -u) default; do \
		ATEN_CPU_CAPABILITY=$$capability $(BIN)/python -S -m pytest -q -s -m 'not triton' -k 'not (torch or billion)' \
			tests/ops/test_fields.py tests/ops/test_atoms.py tests/compiler/test_layers.py tests/compiler/test_fusion.py || exit 1; \
	done

# Other people's packages conflict, so each set has an environment: MACE pins an old e3nn, The Well an fsspec that
# PhysicsNeMo refuses, and metatrain an older torch. e3nn needs TorchScript, which torch 2.16 lacks.
PACKAGES_mace := torch==2.15.0 mace-torch==0.3.17 nvidia-physicsnemo==2.3.0
PACKAGES_e3nn := torch==2.15.0 sevenn==0.13.0 nequip==0.19.1 nequip-allegro==0.8.3 neuraloperator==2.0.0 torchcfm==1.0.7 \
	the_well==1.2.0 timm==1.1.0 wandb==0.32.0 diffusers==0.44.0 flow_matching==1.0.10
PACKAGES_graphs := torch==2.14.1 schnetpack==2.2.0 matgl==4.2.0 chgnet==0.4.2 torchani==2.20.0 torchmd-net==3.1.0 \
	torch_geometric==2.8.1 metatrain==2026.4.1
# orb pins dm-tree 0.1.8, which has no wheel for Python 3.14. So it goes in alone, beside a current one and its other needs.
NO_DEPS_graphs := orb-models==0.7.0
PACKAGES_graphs += dm-tree==0.1.10 cached-path==1.8.10 'nvalchemi-toolkit-ops[torch]==0.3.1'
ENVIRONMENTS := .venv-mace .venv-e3nn .venv-graphs

.venv-%/.installed:
	$(PYTHON) -m venv .venv-$*
	.venv-$*/bin/pip install -q $(PACKAGES_$*) pytest pytest-benchmark hypothesis cloudpickle tqdm
	$(if $(NO_DEPS_$*),.venv-$*/bin/pip install -q --no-deps $(NO_DEPS_$*))
	touch $@

test-integrations: $(ENVIRONMENTS:=/.installed)
	for environment in $(ENVIRONMENTS); do \
		$$environment/bin/pip install -q . && $$environment/bin/python -m pytest -q -rs tests/frameworks || exit 1; \
	done

# Each model runs in a process of its own, so that its first call is one, and a crash of torch.compile costs one row.
bench-models: $(READY) $(ENVIRONMENTS:=/.installed)
	rm -rf build/models
	for environment in $(ENVIRONMENTS); do $$environment/bin/pip install -q . || exit 1; done
	$(BIN)/python benchmarks/published.py build/models $(ENVIRONMENTS)
	$(BIN)/python benchmarks/results.py models build/models

dist: $(READY)
	$(BIN)/python -m build
