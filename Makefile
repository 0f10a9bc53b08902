# Each target sets up what it needs: system packages, .venv and the build.
PYTHON ?= python3
BIN := .venv/bin
JOBS := $(shell nproc)
# The tests start hundreds of Pythons, and each would compile PyTorch's source again.
unexport PYTHONDONTWRITEBYTECODE

SOURCES := CMakeLists.txt $(shell find include src packaging -type f)
C_FILES := $(shell find include src tests examples -name '*.[ch]')
SHELL_FILES := .ci/run tests/c/install.sh packaging/covey.bash $(filter-out %.py,$(wildcard scripts/*[a-z]))

.PHONY: demo test test-c test-python test-jobs test-offline test-oldest test-newest test-arm
.PHONY: lint format sanitize sanitize-c sanitize-command fuzz bench gpu-check dist setup clean

demo: setup
	$(BIN)/python examples/digits.py

test: test-c test-python
	$(MAKE) --jobs 2 --output-sync test-jobs test-offline

test-c: setup test-packages
	$(call c-tests,develop,)

# These watch the clock, or start processes by the number of cores. They mostly wait, so only
# test-offline, which does too, runs beside them.
TIMED := tests/jobs tests/test_process.py
test-python: setup test-packages
	OMP_WAIT_POLICY=passive $(BIN)/pytest --numprocesses auto --maxprocesses 4 --dist worksteal \
		$(TIMED:%=--ignore=%)

test-jobs: setup test-packages
	$(BIN)/pytest $(TIMED) --ignore=tests/jobs/offline

# Slurm, Ray and Chromium, with no network but loopback. Slurm's tests need root.
test-offline: setup test-packages
	scripts/offline $(BIN)/pytest tests/jobs/offline

test-oldest test-newest: setup test-packages
	scripts/test-version $(@:test-%=%) $(TESTS)

sanitize: sanitize-c
	$(MAKE) sanitize-command

sanitize-c: setup test-packages
	$(call c-tests,asan,address$(COMMA)undefined,COVEY_TEST_SEEDS=8)
	$(call c-tests,tsan,thread,COVEY_TEST_SEEDS=4)

sanitize-command: setup test-packages
	$(call c-build,asan,address$(COMMA)undefined) --target covey_command
	COVEY_TEST_COMMAND=$(CURDIR)/build/asan/covey $(BIN)/pytest -q tests/jobs/test_command_*.py

# The NEON kernels, on an emulated processor.
test-arm: system-packages test-packages check-packages
	cmake -S . -B build/arm -DCOVEY_DEVELOP=ON -DCMAKE_SYSTEM_NAME=Linux \
		-DCMAKE_SYSTEM_PROCESSOR=aarch64 -DCMAKE_C_COMPILER=aarch64-linux-gnu-gcc \
		-DCMAKE_CROSSCOMPILING_EMULATOR=qemu-aarch64
	cmake --build build/arm --parallel $(JOBS)
	COVEY_TEST_SEEDS=4 ctest --test-dir build/arm --parallel $(JOBS) --output-on-failure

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
lint: setup test-packages check-packages
	cmake -S . -B build/lint -DCOVEY_DEVELOP=ON
	@clang-format --dry-run --Werror $(C_FILES)
	@printf '%s\n' $(filter-out %/neon.c,$(filter %.c,$(C_FILES))) \
		| xargs -P $(JOBS) -n 4 clang-tidy --quiet -p build/lint
	clang-tidy --quiet src/cpu/neon.c -- --target=aarch64-linux-gnu -std=c11 -Iinclude -Isrc
	$(ESLINT) build/lint/page.js
	shellcheck --shell=bash $(SHELL_FILES)
	$(BIN)/ruff format --check
	$(BIN)/ruff check
	$(BIN)/mypy

format: setup check-packages
	@clang-format -i $(C_FILES)
	$(BIN)/ruff check --select I --fix
	$(BIN)/ruff format
	$(BIN)/python scripts/list_ops.py > docs/ops.md
	$(BIN)/python scripts/describe_command.py

bench: setup
	$(call install,bench)
	$(BIN)/python bench/fleets.py --json build/bench/fleets.json
	$(BIN)/python bench/chart.py build/bench/fleets.json build/bench/fleets.svg
	$(BIN)/python bench/calls.py
	$(BIN)/python bench/scaling.py
	$(BIN)/python bench/jobs.py
	$(BIN)/python bench/reports.py
	$(BIN)/python bench/populations.py
	$(BIN)/python bench/sweep.py --json build/bench/sweep.json

# It needs no network, so it takes the Python that is there.
gpu-check:
	PYTHON=$(or $(wildcard $(BIN)/python),$(PYTHON)) scripts/gpu-check

dist: setup
	PYTHON=$(CURDIR)/$(BIN)/python scripts/dist dist

clean:
	rm -rf build

setup: .venv/built

.PHONY: system-packages test-packages check-packages
system-packages:
	@scripts/install-packages build-essential cmake git python3-venv libsqlite3-dev libpcre2-dev \
		parallel procps dataset-fashion-mnist

test-packages:
	@scripts/install-packages libcmocka-dev pocl-opencl-icd ocl-icd-opencl-dev oclgrind \
		pkg-config man-db zsh fish iproute2 slurmctld slurmd slurm-client munge chromium

check-packages:
	@scripts/install-packages clang-format clang-tidy clang libclang-rt-dev eslint shellcheck \
		gcc-aarch64-linux-gnu libc6-dev-arm64-cross qemu-user libcmocka-dev:arm64

$(BIN)/uv: | system-packages
	$(PYTHON) -m venv .venv
	$(BIN)/pip install uv

# Editable: changes to Python need no new install, and changes to C get one.
install = $(BIN)/uv pip install --quiet --python $(BIN)/python --reinstall-package covey \
	--config-settings build-dir=build/python --editable '.[$(1)]'
.venv/built: pyproject.toml $(SOURCES) | $(BIN)/uv
	$(call install,dev)
	touch $@

COMMA := ,
define c-build
cmake -S . -B build/$(1) -DCOVEY_DEVELOP=ON -DCOVEY_SANITIZE=$(2)
cmake --build build/$(1) --parallel $(JOBS)
endef

define c-tests
$(call c-build,$(1),$(2))
$(3) ctest --test-dir build/$(1) --parallel $(JOBS) --output-on-failure
endef
