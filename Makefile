# Every target sets up what it needs in .venv. It takes Python 3.10+, make and a C++17 compiler.
PYTHON ?= python3
BIN := $(CURDIR)/.venv/bin
PIP := $(BIN)/pip install --quiet --disable-pip-version-check --constraint constraints.txt
NATIVE := CMakeLists.txt $(wildcard engine/native/*)
SERVERS := $(CURDIR)/.tools/servers/bin
USERS_PATH := $(PATH)
export PATH := $(BIN):$(SERVERS):$(PATH)

.PHONY: demo test test-slow test-frameworks test-release test-oldest test-newest soak fuzz lint bench bench-frameworks gpu-check gpu-wheels clean

demo: .venv/.built
	$(BIN)/tierctl demo

test: .venv/.built .venv/.with-test
	$(BIN)/pytest --numprocesses 3 --dist worksteal $(ARGS)

test-slow: .venv/.built .venv/.with-test .venv/.with-examples
	$(BIN)/pytest --numprocesses 3 --dist worksteal -m 'slow and not soak' $(ARGS)

# Each folder of tests/frameworks runs in an environment of its own, since their requirements conflict.
FRAMEWORKS ?= $(notdir $(patsubst %/,%,$(dir $(wildcard tests/frameworks/*/requirements.txt))))
test-frameworks: $(FRAMEWORKS:%=test-framework-%)
test-framework-%: .tools/frameworks/%/.installed
	PATH=$(CURDIR)/$(<D)/bin:$$PATH $(<D)/bin/python -m pytest -m '' tests/frameworks/$* $(ARGS)

test-release: .venv/.built .venv/.with-test .venv/.with-release
	$(BIN)/pytest -m release tests/release/test_installs.py $(ARGS)

# These two ignore constraints.txt. Each makes a new environment of several GB, which stays for a closer look.
TRIAL = $(CURDIR)/.tools/$@
TRIAL_TOOLS := hypothesis jsonschema 'moto[server]' omegaconf psutil pyftpdlib pytest pytest-timeout s3fs \
  'setuptools>=70.1' torchdata
TRIAL_TESTS := tests/engine/state tests/engine/api/test_checkpointer.py tests/engine/integrations/test_dcp.py \
  tests/policies/config/test_load.py \
  tests/tiers tests/tools

test-oldest: PINS = grep -oE '"[a-z0-9-]+>=[0-9.]+"' | tr -d '"' | sed 's/>=/==/'
test-newest: PINS = sed d
test-oldest test-newest:
	$(PYTHON) -m venv --clear $(TRIAL)
	sed -n '1,/^\[project.optional/p' pyproject.toml | $(PINS) > $(TRIAL)/pins.txt
	PIP_CONSTRAINT=$(TRIAL)/pins.txt PIP_BUILD_CONSTRAINT=$(TRIAL)/pins.txt $(TRIAL)/bin/pip install . $(TRIAL_TOOLS)
	$(TRIAL)/bin/tierctl demo
	$(TRIAL)/bin/pytest -m 'not (soak or release)' $(or $(ARGS),$(TRIAL_TESTS))

soak: FAULTS ?= 500
soak: .venv/.built .venv/.with-test $(SERVERS)/minio
	TIERCTL_SOAK_FAULTS=$(FAULTS) TIERCTL_SOAK_SEED=$(or $(SEED),$$(date +%s)) TIERCTL_TEST_MINIO=$(SERVERS)/minio \
	  $(BIN)/pytest -m soak -s tests/soak $(ARGS)

fuzz: .venv/.built .venv/.with-test .venv/.with-fuzz
	cd tests && $(BIN)/python -m fuzz $(ARGS)

lint: .venv/.built .venv/.with-lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	git ls-files '*.cpp' '*.h' | xargs $(BIN)/clang-format --dry-run --Werror
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: .venv/.built .venv/.with-bench $(SERVERS)/minio
	$(BIN)/python -m benchmarks $(ARGS)

bench-frameworks: $(patsubst benchmarks/frameworks/%.py,bench-framework-%,$(wildcard $(FRAMEWORKS:%=benchmarks/frameworks/%.py)))
bench-framework-%: .tools/frameworks/%/.installed
	$(<D)/bin/python -m benchmarks frameworks.$* $(ARGS)

# Uses the torch of $(PYTHON), not that of .venv.
gpu-check:
	PATH='$(USERS_PATH)' $(PYTHON) -m benchmarks.gpu_check $(ARGS)

# All that gpu-check needs besides torch and numpy, for a machine without a network.
gpu-wheels: FOR_PYTHON ?= $(shell $(PYTHON) -c 'import sysconfig; print(sysconfig.get_python_version())')
gpu-wheels: FOR_MACHINE ?= $(shell uname -m)
gpu-wheels: .venv/.created
	rm -rf build/wheels
	sed -n '/^dependencies/,/^]/p' pyproject.toml | grep -oP '"\K(?!torch|numpy)[a-z][^"]+' | xargs -d '\n' \
	  $(BIN)/pip download --quiet --disable-pip-version-check --constraint constraints.txt --dest build/wheels \
	  --only-binary :all: --python-version $(FOR_PYTHON) \
	  $(foreach tag,_2_28 _2_27 _2_17 2014,--platform manylinux$(tag)_$(FOR_MACHINE)) \
	  scikit-build-core nanobind cmake psutil pytest pytest-timeout pytest-xdist

clean:
	rm -rf .venv .tools build

$(SERVERS)/minio:
	micromamba create --quiet --yes --prefix $(dir $(SERVERS)) --channel conda-forge minio-server rclone

# The environment adds to the packages of .venv. Its requirements are complete, so pip resolves nothing.
.PRECIOUS: .tools/frameworks/%/.installed
.tools/frameworks/%/.installed: tests/frameworks/%/requirements.txt | .venv/.built .venv/.with-test
	$(BIN)/python -m venv --clear --without-pip $(@D)
	echo "import site; site.addsitedir('$$(echo $(CURDIR)/.venv/lib/python*/site-packages)')" \
	  > $$(echo $(@D)/lib/python*/site-packages)/project.pth
	$(BIN)/pip --python $(@D)/bin/python install --quiet --disable-pip-version-check --no-deps \
	  --ignore-requires-python --requirement $<
	@touch $@

.venv/.created: pyproject.toml constraints.txt
	test -x $(BIN)/pip || $(PYTHON) -m venv .venv
	$(PIP) scikit-build-core nanobind cmake ninja
	@touch $@

.venv/.built: .venv/.created $(NATIVE)
	$(PIP) --no-build-isolation --config-settings build-dir=build/py --editable .
	@touch $@

# The stem is one extra, or several with commas between them, which pip then resolves in one run.
.venv/.with-%: .venv/.created | .venv/.built
	$(PIP) --no-build-isolation --config-settings build-dir=build/py --editable '.[$*]'
	@for extra in $$(echo $* | tr , ' '); do touch .venv/.with-$$extra; done; touch $@
