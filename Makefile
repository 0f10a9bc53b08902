# Each target sets up what it needs: system packages, .venv and the build.
PYTHON ?= python3
BIN := .venv/bin
JOBS := $(shell nproc)

SOURCES := CMakeLists.txt $(shell find include src -type f)
C_FILES := $(shell find include src tests examples -name '*.[ch]')

.PHONY: demo test test-c test-python lint format sanitize sanitize-c sanitize-command fuzz
.PHONY: test-arm bench gpu-check setup clean

demo: setup
	$(BIN)/python examples/digits.py

test: test-c test-python

test-c: setup
	$(call c-tests,develop,)

# Those that watch the clock, or start processes by the number of cores, run alone.
ALONE := tests/jobs tests/test_process.py
test-python: setup
	OMP_WAIT_POLICY=passive $(BIN)/pytest --numprocesses auto --maxprocesses 4 --dist worksteal \
		$(ALONE:%=--ignore=%)
	$(BIN)/pytest $(ALONE)

sanitize: sanitize-c
	$(MAKE) sanitize-command

sanitize-c: setup
	$(call c-tests,asan,address$(COMMA)undefined,COVEY_TEST_SEEDS=16)
	$(call c-tests,tsan,thread,COVEY_TEST_SEEDS=4)

sanitize-command: setup
	$(call c-build,asan,address$(COMMA)undefined) --target covey_command
	COVEY_TEST_COMMAND=$(CURDIR)/build/asan/covey $(BIN)/pytest -q tests/jobs/test_command_*.py

# The NEON kernels, on an emulated processor.
test-arm: system-packages check-packages
	cmake -S . -B build/arm -DCOVEY_DEVELOP=ON -DCMAKE_SYSTEM_NAME=Linux \
		-DCMAKE_SYSTEM_PROCESSOR=aarch64 -DCMAKE_C_COMPILER=aarch64-linux-gnu-gcc \
		-DCMAKE_CROSSCOMPILING_EMULATOR=qemu-aarch64
	cmake --build build/arm --parallel $(JOBS)
	COVEY_TEST_SEEDS=4 ctest --test-dir build/arm --parallel $(JOBS) --output-on-failure

FUZZ_SECONDS ?= 20
fuzz: system-packages check-packages
	cmake -S . -B build/fuzz -DCMAKE_C_COMPILER=clang -DCOVEY_DEVELOP=ON \
		-DCOVEY_SANITIZE=fuzzer-no-link,address,undefined
	cmake --build build/fuzz --parallel $(JOBS) --target fuzz_parsers
	cd build/fuzz && tests/c/fuzz_parsers -max_total_time=$(FUZZ_SECONDS) -max_len=512 -timeout=5 \
		-verbosity=0 -print_final_stats=1 -dict=$(CURDIR)/tests/c/fuzz_parsers.dict 2>log \
		|| { tail -n 60 log; exit 1; }
	@grep executed_units build/fuzz/log

lint: setup check-packages
	cmake -S . -B build/lint -DCOVEY_DEVELOP=ON
	@clang-format --dry-run --Werror $(C_FILES)
	@printf '%s\n' $(filter-out %/neon.c,$(filter %.c,$(C_FILES))) \
		| xargs -P $(JOBS) -n 4 clang-tidy --quiet -p build/lint
	clang-tidy --quiet src/cpu/neon.c -- --target=aarch64-linux-gnu -std=c11 -Iinclude -Isrc
	$(BIN)/ruff format --check
	$(BIN)/ruff check
	$(BIN)/mypy

format: setup check-packages
	clang-format -i $(C_FILES)
	$(BIN)/ruff check --select I --fix
	$(BIN)/ruff format
	$(BIN)/python scripts/list_ops.py > docs/ops.md

bench: setup
	$(BIN)/pip install --editable '.[bench]' --config-settings build-dir=build/python
	$(BIN)/python bench/fleets.py --json build/bench/fleets.json
	$(BIN)/python bench/chart.py build/bench/fleets.json build/bench/fleets.svg
	$(BIN)/python bench/calls.py
	$(BIN)/python bench/scaling.py
	$(BIN)/python bench/jobs.py
	$(BIN)/python bench/populations.py
	$(BIN)/python bench/sweep.py --json build/bench/sweep.json

# It needs no network, so it takes the Python that is there.
gpu-check:
	PYTHON=$(or $(wildcard $(BIN)/python),$(PYTHON)) scripts/gpu-check

clean:
	rm -rf build

setup: .venv/built

.PHONY: system-packages check-packages
system-packages:
	@scripts/install-packages build-essential cmake git python3-venv libcmocka-dev \
		libsqlite3-dev libpcre2-8-0 parallel procps dataset-fashion-mnist \
		pocl-opencl-icd ocl-icd-opencl-dev oclgrind

check-packages:
	@scripts/install-packages clang-format clang-tidy clang libclang-rt-dev \
		gcc-aarch64-linux-gnu libc6-dev-arm64-cross qemu-user libcmocka-dev:arm64

$(BIN)/python: | system-packages
	$(PYTHON) -m venv .venv

# Editable: changes to Python need no new install, and changes to C get one.
.venv/built: pyproject.toml $(SOURCES) | $(BIN)/python
	$(BIN)/pip install --editable '.[dev]' --config-settings build-dir=build/python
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
