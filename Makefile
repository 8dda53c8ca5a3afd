# Every target sets up what it needs in .venv. It takes Python 3.10+, make and a C++17 compiler.
PYTHON ?= python3
BIN := $(CURDIR)/.venv/bin
PIP := $(BIN)/pip install --quiet --disable-pip-version-check --constraint constraints.txt
NATIVE := CMakeLists.txt $(wildcard engine/native/*)
export PATH := $(BIN):$(CURDIR)/.tools/bench/bin:$(PATH)

.PHONY: demo test test-slow lint bench clean

demo: .venv/.built
	$(BIN)/tierctl demo

test: .venv/.built .venv/.with-test
	$(BIN)/pytest --numprocesses 3 --dist worksteal $(ARGS)

test-slow: .venv/.built .venv/.with-test .venv/.with-examples
	$(BIN)/pytest --numprocesses 2 --dist worksteal -m slow $(ARGS)

lint: .venv/.built .venv/.with-lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	git ls-files '*.cpp' '*.h' | xargs $(BIN)/clang-format --dry-run --Werror
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: .venv/.built .venv/.with-bench
	{ command -v minio && command -v rclone; } >/dev/null || \
	  micromamba create -qy -p ./.tools/bench -c conda-forge minio-server rclone
	$(BIN)/python -m benchmarks $(ARGS)

clean:
	rm -rf .venv .tools build

.venv/.created: pyproject.toml constraints.txt
	test -x $(BIN)/pip || $(PYTHON) -m venv .venv
	$(PIP) scikit-build-core nanobind cmake ninja
	@touch $@

.venv/.built: .venv/.created $(NATIVE)
	$(PIP) --no-build-isolation --config-settings build-dir=build/py --editable .
	@touch $@

.venv/.with-%: .venv/.created | .venv/.built
	$(PIP) --no-build-isolation --config-settings build-dir=build/py --editable '.[$*]'
	@touch $@
