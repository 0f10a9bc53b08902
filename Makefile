# Each target sets up what it needs: system packages, .venv and the build.
PYTHON ?= python3
BIN := .venv/bin
JOBS := $(shell nproc)
# The tests start hundreds of Pythons, and each would compile PyTorch's source again.
unexport PYTHONDONTWRITEBYTECODE
# CMake's own make chooses how many jobs it runs.
unexport MAKEFLAGS
ifdef COVEY_TIMES
SHELL = .ci/timed $(or $@,make)
endif
CTEST := ctest --parallel $(JOBS) --output-on-failure --no-tests=error --test-dir

SOURCES := CMakeLists.txt $(shell find include src packaging -type f)
C_FILES := $(shell find include src tests examples -name '*.[ch]')
SHELL_FILES := .ci/run .ci/timed tests/c/install.sh packaging/covey.bash $(filter-out %.py,$(wildcard scripts/*[a-z0-9]))

.PHONY: demo test test-all test-c test-python test-slow test-offline test-kernels test-arm
.PHONY: test-oldest test-newest test-rhel8 lint format sanitize sanitize-address sanitize-thread sanitize-command
.PHONY: fuzz bench gpu-check dist setup develop asan clean

demo: setup
	$(BIN)/python examples/digits.py

test: test-c test-python

# Outside CI, the tests of RHEL 8 are left out on a machine that cannot make its stand-in.
RHEL8 := $(if $(CI)$(shell [ "$$(uname -m)" = x86_64 ] && command -v micromamba),build/rhel8/made)

test-all: test test-offline test-kernels test-slow sanitize test-arm fuzz $(if $(RHEL8),test-rhel8)

LONG_GPU_TESTS := 'gpu_(cases|mutants)'
test-c: develop
	$(CTEST) build/main --exclude-regex $(LONG_GPU_TESTS)

# The GPU's kernels on random shapes, and with each barrier left out in turn.
test-kernels: develop
	$(CTEST) build/main --tests-regex $(LONG_GPU_TESTS)

# More workers than cores, since the tests of jobs often wait.
PYTEST := OMP_WAIT_POLICY=passive $(BIN)/pytest --quiet --durations 10 --dist worksteal \
	--numprocesses $(shell expr $(JOBS) + 2) --maxprocesses 8
test-python: setup test-packages
	$(PYTEST) -m 'not slow'

test-slow: setup test-packages older-nvrtc hydra-sweepers $(RHEL8)
	$(PYTEST) -m slow

# Slurm, Ray and Chromium, with no network but loopback. Slurm's tests need root.
test-offline: .venv/offline offline-packages
	scripts/offline $(BIN)/pytest --quiet --durations 10 \
		tests/backends/test_ray.py tests/backends/test_slurm.py tests/report/test_page.py

test-oldest test-newest: setup test-packages
	scripts/test-version $(@:test-%=%) $(TESTS)

test-rhel8: setup test-packages build/rhel8/made
	scripts/test-rhel8 $(TESTS)

build/rhel8/made: scripts/make-rhel8 tests/doubles/old_kernel.c | setup
	scripts/make-rhel8
	touch $@

sanitize: sanitize-address sanitize-thread sanitize-command

asan: setup test-packages
	$(call c-build,asan,address$(COMMA)undefined)

sanitize-address: asan
	COVEY_TEST_SEEDS=8 $(CTEST) build/asan

sanitize-thread: setup test-packages
	$(call c-build,tsan,thread)
	COVEY_TEST_SEEDS=4 $(CTEST) build/tsan

sanitize-command: asan
	COVEY_TEST_COMMAND=$(CURDIR)/build/asan/covey $(PYTEST) tests/*/test_command_*.py

# The NEON kernels, on an emulated processor.
test-arm: system-packages test-packages check-packages
	cmake -S . -B build/arm -DCOVEY_DEVELOP=ON -DCMAKE_SYSTEM_NAME=Linux \
		-DCMAKE_SYSTEM_PROCESSOR=aarch64 -DCMAKE_C_COMPILER=aarch64-linux-gnu-gcc \
		-DCMAKE_CROSSCOMPILING_EMULATOR=qemu-aarch64
	cmake --build build/arm --parallel $(JOBS)
	COVEY_TEST_SEEDS=4 $(CTEST) build/arm

FUZZ_SECONDS ?= 10
fuzz: system-packages test-packages check-packages
	cmake -S . -B build/fuzz -DCMAKE_C_COMPILER=clang -DCOVEY_DEVELOP=ON \
		-DCOVEY_SANITIZE=fuzzer-no-link,address,undefined
	cmake --build build/fuzz --parallel $(JOBS) --target fuzz_parsers
	cd build/fuzz && tests/c/fuzz_parsers -max_total_time=$(FUZZ_SECONDS) -max_len=512 -timeout=5 \
		-verbosity=0 -print_final_stats=1 -dict=$(CURDIR)/tests/c/fuzz_parsers.dict 2>log \
		|| { tail -n 60 log; exit 1; }
	@grep executed_units build/fuzz/log

# Only Debian's own build of Node finds its modules unaided.
ESLINT := NODE_PATH=/usr/share/nodejs eslint --no-eslintrc --config .eslintrc.json --format unix
lint: develop .venv/offline check-packages
	@clang-format --dry-run --Werror $(C_FILES)
	@printf '%s\n' $(filter-out %/neon.c,$(filter %.c,$(C_FILES))) \
		| xargs -P $(JOBS) -n 4 clang-tidy --quiet -p build/main
	clang-tidy --quiet src/cpu/simd/neon.c -- --target=aarch64-linux-gnu -std=c11 -D_GNU_SOURCE -Iinclude -Isrc
	$(ESLINT) build/main/page.js
	shellcheck --shell=bash $(SHELL_FILES)
	$(BIN)/ruff format --check
	$(BIN)/ruff check
	$(BIN)/lint-imports --no-cache
	$(BIN)/mypy

format: setup check-packages
	@clang-format -i $(C_FILES)
	$(BIN)/ruff check --select I --fix
	$(BIN)/ruff format
	$(BIN)/python scripts/list_ops.py > docs/ops.md
	$(BIN)/python scripts/describe_command.py

bench: setup
	$(INSTALL) $(EXTRA)bench
	$(BIN)/python bench/fleets.py --json build/bench/fleets.json
	$(BIN)/python bench/chart.py build/bench/fleets.json build/bench/fleets.svg
	$(BIN)/python bench/steps.py
	$(BIN)/python bench/calls.py
	$(BIN)/python bench/call_costs.py
	$(BIN)/python bench/fallback.py
	$(BIN)/python bench/lora.py --repeats 1
	$(BIN)/python bench/probes.py
	$(BIN)/python bench/scaling.py
	$(BIN)/python bench/plans.py
	$(BIN)/python bench/instructions.py
	$(BIN)/python bench/compiling.py
	$(BIN)/python bench/jobs.py
	$(BIN)/python bench/reports.py
	$(BIN)/python bench/populations.py
	$(BIN)/python bench/tabular.py
	$(BIN)/python bench/sweep.py --json build/bench/sweep.json

# It needs no network, so it takes the Python that is there.
gpu-check:
	PYTHON=$(or $(wildcard $(BIN)/python),$(PYTHON)) scripts/gpu-check

dist: setup
	PYTHON=$(CURDIR)/$(BIN)/python scripts/dist dist

clean:
	rm -rf build

# No package may arrive while tests run beside the install.
setup: .venv/built $(if $(filter test-all lint,$(MAKECMDGOALS)),.venv/offline)

.PHONY: system-packages test-packages offline-packages check-packages
system-packages:
	@scripts/install-packages build-essential cmake git python3-venv libsqlite3-dev libpcre2-dev \
		libjson-c-dev libcmocka-dev parallel procps dataset-fashion-mnist

test-packages:
	@scripts/install-packages pkg-config man-db zsh fish

offline-packages:
	@scripts/install-packages iproute2 slurmctld slurmd slurm-client munge chromium

check-packages:
	@scripts/install-packages clang-format clang-tidy clang libclang-rt-dev eslint shellcheck \
		gcc-aarch64-linux-gnu libc6-dev-arm64-cross qemu-user libcmocka-dev:arm64

$(BIN)/uv: | system-packages
	$(PYTHON) -m venv .venv
	$(BIN)/pip install uv

INSTALL := $(BIN)/uv pip install --quiet --python $(BIN)/python
EXTRA := --requirements pyproject.toml --extra=
# The demo must build with any compiler, whatever it warns of. Otherwise the install builds as the
# C tests do, but only what it needs. The example stands for the library, which Ninja would take for
# the command of the same name.
ifeq ($(filter-out demo,$(MAKECMDGOALS)),)
SETTINGS := -C cmake.define.COVEY_DEVELOP=OFF
else
SETTINGS := -C cmake.define.COVEY_DEVELOP=ON \
	-C 'build.targets=fleet_example;covey_jobs;covey_watch;covey_command'
endif
# The install is editable: changes to Python need no new one, unless they add a package. It builds
# outside isolation, where each new environment would make CMake start again.
PACKAGES := $(shell find python -name __init__.py)
.venv/built: pyproject.toml $(SOURCES) $(PACKAGES) | $(BIN)/uv system-packages
	$(INSTALL) $(EXTRA)dev
	$(INSTALL) --no-build-isolation --no-deps --reinstall-package covey --editable . \
		-C build-dir=build/main $(SETTINGS)
	touch $@

.venv/offline: pyproject.toml | .venv/built
	$(INSTALL) $(EXTRA)offline
	touch $@

# PyTorch's wheels also bring these compilers, which have faults that the newest lacks.
.PHONY: older-nvrtc
older-nvrtc: | $(BIN)/uv
	$(INSTALL) --target build/nvrtc/11.8 'nvidia-cuda-nvrtc-cu11==11.8.*'
	$(INSTALL) --target build/nvrtc/12.4 'nvidia-cuda-nvrtc-cu12==12.4.*'
	$(INSTALL) --target build/nvrtc/13.0 'nvidia-cuda-nvrtc==13.0.*'

# Hydra 1.3's sweeper needs Optuna 2, which cannot be in one environment with covey's extra.
.PHONY: hydra-sweepers
hydra-sweepers: | $(BIN)/uv
	$(INSTALL) --no-deps --target build/hydra/1.3 'hydra-core==1.3.*' 'omegaconf==2.3.*' \
		'hydra-optuna-sweeper==1.3.*' 'optuna==2.*' cmaes
	$(INSTALL) --no-deps --target build/hydra/1.4 'hydra-core>=1.4.0rc3,<1.5' \
		'omegaconf>=2.4.1rc1,<2.5' 'hydra-optuna-sweeper>=1.4.0rc3,<1.5'

# The C tests and the linter go on from the install's build, with CMake's own rules for installing.
develop: setup test-packages
	cmake -S . -B build/main -DCOVEY_DEVELOP=ON -U 'SKBUILD*'
	cmake --build build/main --parallel $(JOBS)

COMMA := ,
define c-build
cmake -S . -B build/$(1) -DCOVEY_DEVELOP=ON -DCOVEY_SANITIZE=$(2)
cmake --build build/$(1) --parallel $(JOBS)
endef
