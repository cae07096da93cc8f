# Tests. To join `make test`, a target adds its name to TEST_TARGETS.

TEST_TARGETS += test-c test-c-sanitized test-python
# What is in a folder named stand_ins is built by the Python test that uses it.
UNIT_SOURCES := $(call files,tests/protocol tests/device tests/daemon,%.c)
UNIT_TESTS := $(call objects,$(foreach file,$(UNIT_SOURCES),$(if $(findstring /stand_ins/,$(file)),,$(file))))
# Tests that start a daemon or load the library use this build's.
TEST_ENVIRONMENT = UOPD_BINARY=$(abspath $(BUILD)/uopd) UOPD_LIBRARY=$(abspath $(BUILD)/libuopd.so)
PYTEST = $(PYTHON) -m pytest

.PHONY: test test-c test-c-sanitized test-python test-slow test-differential test-mutants soak
.PHONY: check-fast coverage
# One at a time, since some tests measure time; each builds in parallel.
test: prepared
	@for target in $(TEST_TARGETS); do $(MAKE) $(JOBS) $$target || exit; done

$(BUILD)/unit-tests: $(UNIT_TESTS) $(DAEMON) $(DEVICE) $(PROTOCOL)
	$(CC) $(ALL_CFLAGS) $(LDFLAGS) $^ -lcriterion $(LIBS) -o $@

test-c: $(BUILD)/unit-tests $(BUILD)/uopd
	$(TEST_ENVIRONMENT) timeout 300 $< --timeout 60 $(CRITERION_FLAGS)

test-c-sanitized:
	@$(MAKE) $(JOBS) --silent BUILD=$(BUILD)/sanitized SANITIZE=address,undefined \
	  CFLAGS='-O1 -g' test-c

test-python: all
	$(TEST_ENVIRONMENT) $(PYTEST) -n 2 --dist loadfile $(PYTEST_FLAGS)

test-differential: prepared
	$(TEST_ENVIRONMENT) PYTHONPATH=tests:tests/shim $(PYTHON) -m differential $(ARGS)

test-mutants: prepared
	$(TEST_ENVIRONMENT) PYTHONPATH=tests:tests/shim $(PYTHON) -m differential.mutants $(ARGS)

soak: prepared
	$(TEST_ENVIRONMENT) PYTHONPATH=. $(PYTHON) tests/soak.py $(ARGS)

# The package is unpacked and not installed, since installing it would start a server on port 22.
$(VENV)/openssh/usr/sbin/sshd:
	scripts/setup.sh openssh-client libwrap0
	mkdir -p $(VENV)/openssh
	cd $(VENV)/openssh && apt-get download -qq openssh-server && dpkg-deb --extract *.deb .

test-slow: prepared $(if $(wildcard /usr/sbin/sshd),,$(VENV)/openssh/usr/sbin/sshd)
	scripts/setup.sh iproute2
	$(PYTHON) -m pip install --quiet --disable-pip-version-check --editable '.[ray]'
	PATH="$$PATH:/usr/sbin:$(abspath $(VENV)/openssh/usr/sbin)" $(TEST_ENVIRONMENT) \
	  $(PYTHON) -m pytest -n 2 --dist loadfile -m slow $(PYTEST_FLAGS)

# What to run before each commit: the quick linters, the C tests, and a pass through each layer.
FAST_TESTS = tests/shim/test_rendering.py tests/shim/test_jit_replay.py \
             tests/frozen/test_loop_requests.py tests/service/test_serve_command.py
check-fast: prepared
	@$(MAKE) $(JOBS) --silent lint-format lint-python test-c
	@$(MAKE) --silent test-python PYTEST_FLAGS='-q --dist load -k "not thousand" $(FAST_TESTS)'

# The tests' own processes and daemons are counted too. What runs on a device is not.
COVERED = $(BUILD)/coverage
coverage: export COVERAGE_FILE = $(abspath $(COVERED))/python.data
coverage: prepared
	$(PYTHON) -m pip install --quiet --disable-pip-version-check --editable '.[coverage]'
	rm -f $(call files,$(COVERED),%.gcda) $(COVERAGE_FILE)*
	@mkdir -p $(COVERED)/c
	-$(MAKE) $(JOBS) --silent BUILD=$(COVERED) CFLAGS='-Og -g --coverage' all test-c
	-$(MAKE) --silent BUILD=$(COVERED) PYTEST='$(PYTHON) -m coverage run -m pytest' test-python
	$(PYTHON) -m gcovr $(COVERED) $(addprefix --filter ,protocol/ device/ daemon/) --print-summary \
	  --gcov-ignore-parse-errors all --html-details $(COVERED)/c/index.html
	$(PYTHON) -m coverage combine --quiet
	$(PYTHON) -m coverage html --directory $(COVERED)/python
	$(PYTHON) -m coverage report --skip-covered
