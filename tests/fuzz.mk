# Fuzzers and random differential tests. `make test` runs each briefly, from a fixed seed; a larger
# SCALE or another SEED tries more, and TEST_DEVICE=cuda or hip tries a GPU.
# `make fuzz-programs`, `fuzz-frames` and `fuzz-models` run for FUZZ_SECONDS, and keep their corpus
# and any finding in $(BUILD)/fuzzing.

TEST_TARGETS += test-fuzz test-compiled test-served test-batches
SEED ?= 1
SCALE ?= 1
TEST_DEVICE ?= cpu:gpu
FUZZ_SECONDS ?= 1200
scaled = $$(($(SCALE) * $(1)))

GENERATOR = $(call objects,$(patsubst %,tests/fuzz/%.c,generate generate_tiles))
TRIAL   = $(GENERATOR) $(call objects,$(patsubst %,tests/fuzz/%.c,reference trial))
INNER   = $(BUILD)/tests/daemon/inner_daemon.o
PRODUCT = $(DAEMON) $(DEVICE) $(PROTOCOL)

$(BUILD)/fuzz-programs: $(TRIAL)
$(BUILD)/fuzz-frames: $(GENERATOR) $(INNER)
$(BUILD)/fuzz-models: $(INNER)
$(BUILD)/fuzz-programs $(BUILD)/fuzz-frames $(BUILD)/fuzz-models: $(BUILD)/fuzz-%: $(BUILD)/tests/fuzz/%.o $(PRODUCT)
	$(CC) $(ALL_CFLAGS) -fsanitize=fuzzer $(LDFLAGS) $^ $(LIBS) -o $@

RANDOM = $(patsubst %,$(BUILD)/random-%,compiled served batches)
$(BUILD)/random-compiled $(BUILD)/random-served: $(TRIAL)
$(BUILD)/random-served $(BUILD)/random-batches: $(INNER)
$(RANDOM): $(BUILD)/random-%: $(BUILD)/tests/fuzz/%.o $(BUILD)/tests/fuzz/campaign.o $(PRODUCT)
	$(CC) $(ALL_CFLAGS) $(LDFLAGS) $^ $(LIBS) -o $@

$(BUILD)/hopper-code: $(BUILD)/tests/fuzz/hopper_code.o $(PRODUCT)
	$(CC) $(ALL_CFLAGS) $(LDFLAGS) $^ $(LIBS) -o $@
test-python: $(BUILD)/hopper-code

# So that tests/daemon/serve/allocations.c can make them fail.
$(BUILD)/unit-tests: LDFLAGS += -Wl,--wrap=malloc,--wrap=calloc,--wrap=realloc,--wrap=mmap

FUZZING = $(BUILD)/fuzzing
THREADED = $(BUILD)/threaded
FUZZ_FLAGS = -max_len=1024 -len_control=0 -timeout=120 -print_funcs=0 -artifact_prefix=$(FUZZING)/
BRIEFLY = $(FUZZ_FLAGS) -verbosity=0 -seed=$(SEED)
# Choices are taken modulo a count, so the operands of comparisons would teach the fuzzer nothing.
FUZZ_CFLAGS = -O1 -g -fno-sanitize-coverage=trace-cmp
# Older sanitizers cannot place their shadow memory under a newer kernel's address randomisation.
FIXED_ADDRESSES = $(shell setarch -R true 2>/dev/null && echo setarch -R)

.PHONY: sanitizer-packages fuzzers fuzz-programs fuzz-frames fuzz-models
.PHONY: test-fuzz test-compiled test-served test-batches
sanitizer-packages:
	@test -e "$$(clang --print-runtime-dir)/libclang_rt.fuzzer-$$(uname -m).a" || \
	  scripts/setup.sh libclang-rt-$$(clang -dumpversion | cut -d. -f1)-dev

fuzzers: sanitizer-packages
	@$(MAKE) $(JOBS) --silent BUILD=$(FUZZING) CC=clang CFLAGS='$(FUZZ_CFLAGS)' \
	  SANITIZE=address,undefined,fuzzer-no-link $(addprefix $(FUZZING)/fuzz-,programs frames models)

fuzz-programs fuzz-frames fuzz-models: fuzz-%: fuzzers
	mkdir -p $(FUZZING)/corpus/$*
	$(FIXED_ADDRESSES) $(FUZZING)/$@ $(FUZZ_FLAGS) -max_total_time=$(FUZZ_SECONDS) $(FUZZING)/corpus/$*

test-fuzz: fuzzers
	$(FIXED_ADDRESSES) $(FUZZING)/fuzz-programs $(BRIEFLY) -runs=$(call scaled,8000)
	$(FIXED_ADDRESSES) $(FUZZING)/fuzz-models $(BRIEFLY) -runs=$(call scaled,2000)
	$(FIXED_ADDRESSES) $(FUZZING)/fuzz-frames $(BRIEFLY) -runs=$(call scaled,2000)

test-compiled: $(BUILD)/random-compiled
	$< cpu compile $(SEED) $(call scaled,40)
	UOPD_COMPILER=tests/fuzz/ubsan-cc $< cpu compile $(SEED) $(call scaled,20)
	$< cuda compile $(SEED) $(call scaled,10)

test-served: $(BUILD)/random-served
	$< $(TEST_DEVICE) interpret $(SEED) $(call scaled,200)
	$< $(TEST_DEVICE) compile $(SEED) $(call scaled,10)

test-batches: $(BUILD)/random-batches sanitizer-packages
	$< $(TEST_DEVICE) auto $(SEED) $(call scaled,16)
	@$(MAKE) $(JOBS) --silent BUILD=$(THREADED) CC=clang CFLAGS='-O1 -g' SANITIZE=thread \
	  $(THREADED)/random-batches
	TSAN_OPTIONS=halt_on_error=1 $(FIXED_ADDRESSES) \
	  $(THREADED)/random-batches cpu:gpu interpret $(SEED) $(call scaled,16)
