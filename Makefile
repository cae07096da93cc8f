# make          build/uopd and libuopd        make demo     stream text from a language model
# make setup    system packages and .venv     make test     every test, set-up included
# make lint     formatters and linters        make bench    uopd beside tinygrad's own back end
# make check-fast  what to run before a commit; docs/install.md lists the rest
#
# SANITIZE=address,undefined BUILD=build/asan builds a second tree with sanitizers.
# STATIC=1 links libuv and jansson in where they have archives, for a machine that lacks them.

BUILD  ?= build
CFLAGS ?= -O2 -g
WARNINGS = -Wall -Wextra -Wshadow -Wstrict-prototypes -Wmissing-prototypes -Wvla -Wformat=2
ALL_CPPFLAGS = -I. -I$(BUILD) -D_GNU_SOURCE $(CPPFLAGS)
# The interpreter must round as compiled programs do, so nothing is fused behind its back.
ALL_CFLAGS = -std=gnu11 -fPIC -fvisibility=hidden -ffp-contract=off -fno-strict-aliasing -pthread $(WARNINGS) $(CFLAGS) \
             $(if $(SANITIZE),-fsanitize=$(SANITIZE) -fno-sanitize-recover=all)
# $(call archive,LIBRARY,NAMES): under STATIC, the first of those archives that lies beside the shared
# library. Some systems ship none, and libuv's was libuv_a.a before 1.45.
beside  = $(dir $(filter /%,$(shell $(CC) -print-file-name=$(1))))
archive = $(if $(STATIC),$(firstword $(wildcard $(addprefix $(call beside,$(1)),$(2)))))
JANSSON = -ljansson
LIBUV  := $(or $(call archive,libuv.so,libuv.a libuv_a.a),-luv)
LIBS    = $(LIBUV) $(JANSSON) -ldl -lm

# $(call files,FOLDERS,PATTERN): those at any depth.
files    = $(sort $(foreach each,$(wildcard $(1:=/*)),$(filter $(2),$(each)) $(call files,$(each),$(2))))
objects  = $(patsubst %.c,$(BUILD)/%.o,$(wildcard $(1)))
PROTOCOL := $(call objects,$(call files,protocol,%.c))
DEVICE   := $(call objects,$(call files,device,%.c))
DAEMON   := $(filter-out %/main.o,$(call objects,$(call files,daemon,%.c)))

.PHONY: all clean
.DELETE_ON_ERROR:
all: $(BUILD)/uopd $(BUILD)/libuopd.so $(BUILD)/libuopd.a

$(BUILD)/%.o: %.c
	@mkdir -p $(@D)
	$(CC) $(ALL_CPPFLAGS) $(ALL_CFLAGS) -MMD -MP -c $< -o $@

$(BUILD)/uopd: $(BUILD)/daemon/main.o $(DAEMON) $(DEVICE) $(PROTOCOL)
	$(CC) $(ALL_CFLAGS) $(LDFLAGS) $^ $(LIBS) -o $@

$(BUILD)/libuopd.so: $(PROTOCOL)
	$(CC) $(ALL_CFLAGS) $(LDFLAGS) -shared -Wl,-soname,libuopd.so.1,--exclude-libs,ALL $^ \
	  $(JANSSON) -ldl -o $@
	ln -sf libuopd.so $@.1

# One object in which only the public names are global, so that none clashes with a user's.
$(BUILD)/libuopd.a: $(PROTOCOL)
	$(LD) -r $^ -o $(BUILD)/libuopd.o
	objcopy --localize-hidden $(BUILD)/libuopd.o
	$(AR) rcs $@ $(BUILD)/libuopd.o

clean:
	rm -rf $(BUILD)

include $(wildcard device/*.mk scripts/*.mk scripts/*/*.mk tests/*.mk)
-include $(call files,$(addprefix $(BUILD)/,protocol device daemon tests),%.d)
