# Formatters and linters, and compile_commands.json for editors.

C_FILES = $(shell find protocol device daemon scripts tests -name '*.[ch]' -o -name '*.cu')
# What is in device/kernel is compiled for devices; it is checked where a host file includes it.
TIDY_FILES = $(call files,protocol device daemon scripts tests,%.c)

.PHONY: lint lint-format lint-tidy lint-python lint-layers format compile_commands.json
lint: setup
	@$(MAKE) $(JOBS) --keep-going lint-format lint-tidy lint-python lint-layers

lint-format:
	@clang-format --dry-run --Werror $(C_FILES)

lint-tidy: $(TIDY_FILES:%.c=$(BUILD)/%.tidy)

# The object stands for the file and all that it includes, generated headers too.
$(BUILD)/%.tidy: %.c $(BUILD)/%.o .clang-tidy
	@clang-tidy --quiet $< -- $(ALL_CPPFLAGS) -std=gnu11 $(WARNINGS) -fno-caret-diagnostics
	@touch $@

# Examples include the public header as a stranger would, and a test builds each stand-in many ways.
$(BUILD)/scripts/%.tidy: ALL_CPPFLAGS += -Iprotocol
$(BUILD)/tests/device/compile/stand_ins/%.tidy: WARNINGS += -Wno-missing-prototypes
$(BUILD)/tests/device/compile/stand_ins/%.tidy: \
  ALL_CPPFLAGS += -DCARDS=90 -DMAJOR=12 -DMINOR=4 -DVERSION=12040

lint-python:
	$(PYTHON) -m ruff format --check --quiet
	$(PYTHON) -m ruff check --quiet
	$(PYTHON) -m mypy

lint-layers:
	$(PYTHON) -m scripts.check_layers

compile_commands.json:
	@scripts/setup.sh bear
	bear --output $@ -- $(MAKE) $(JOBS) --silent --always-make all $(BUILD)/unit-tests

format: setup
	clang-format -i $(C_FILES)
	$(PYTHON) -m ruff check --quiet --select I --fix
	$(PYTHON) -m ruff format --quiet
