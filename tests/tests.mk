# Tests and linters. To join `make test`, a target adds its name to TEST_TARGETS.

TEST_TARGETS += test-c test-c-sanitized test-python
# What is in a folder named stand_ins is built by the Python test that uses it.
UNIT_SOURCES := $(call files,tests/protocol tests/device tests/daemon,%.c)
UNIT_TESTS := $(call objects,$(foreach file,$(UNIT_SOURCES),$(if $(findstring /stand_ins/,$(file)),,$(file))))
# Tests that start a daemon or load the library use this build's.
TEST_ENVIRONMENT = UOPD_BINARY=$(abspath $(BUILD)/uopd) UOPD_LIBRARY=$(abspath $(BUILD)/libuopd.so)

.PHONY: test test-c test-c-sanitized test-python test-slow soak
# One at a time, since some tests measure time; each builds in parallel.
test: prepared
	@for target in $(TEST_TARGETS); do $(MAKE) $(JOBS) $$target || exit; done

$(BUILD)/unit-tests: $(UNIT_TESTS) $(DAEMON) $(DEVICE) $(PROTOCOL)
	$(CC) $(ALL_CFLAGS) $(LDFLAGS) $^ -lcriterion $(LIBS) -o $@

test-c: $(BUILD)/unit-tests $(BUILD)/uopd
	$(TEST_ENVIRONMENT) $< --timeout 60 $(CRITERION_FLAGS)

test-c-sanitized:
	@$(MAKE) $(JOBS) --silent BUILD=$(BUILD)/sanitized SANITIZE=address,undefined \
	  CFLAGS='-O1 -g' test-c

test-python: all
	$(TEST_ENVIRONMENT) $(PYTHON) -m pytest -n 2 --dist loadfile $(PYTEST_FLAGS)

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
	  $(PYTHON) -m pytest -m slow $(PYTEST_FLAGS)

C_FILES = $(shell find protocol device daemon scripts tests -name '*.[ch]' -o -name '*.cu')
# What is in device/kernel is compiled for devices; it is checked where a host file includes it.
TIDY_FILES = $(call files,protocol device daemon,%.c)

.PHONY: lint lint-format lint-tidy lint-python format
lint: setup
	@$(MAKE) $(JOBS) --keep-going lint-format lint-tidy lint-python

lint-format:
	@clang-format --dry-run --Werror $(C_FILES)

lint-tidy: $(TIDY_FILES:%.c=$(BUILD)/%.tidy)

# The object stands for the file and all that it includes, generated headers too.
$(BUILD)/%.tidy: %.c $(BUILD)/%.o .clang-tidy
	@clang-tidy --quiet $< -- $(ALL_CPPFLAGS) -std=gnu11 $(WARNINGS) -fno-caret-diagnostics
	@touch $@

lint-python:
	$(PYTHON) -m ruff format --check --quiet
	$(PYTHON) -m ruff check --quiet
	$(PYTHON) -m mypy

format: setup
	clang-format -i $(C_FILES)
	$(PYTHON) -m ruff check --quiet --select I --fix
	$(PYTHON) -m ruff format --quiet
