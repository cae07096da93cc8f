# make          build/uopd and libuopd        make demo     stream text from a language model
# make setup    system packages and .venv     make test     every test, set-up included
# make lint     formatters and linters        make bench    uopd beside tinygrad's own back end
#
# SANITIZE=address,undefined BUILD=build/asan builds a second tree with sanitizers.
# STATIC=1 links libuv and jansson in, for a machine that lacks them.

BUILD  ?= build
CFLAGS ?= -O2 -g
WARNINGS = -Wall -Wextra -Wshadow -Wstrict-prototypes -Wmissing-prototypes -Wvla -Wformat=2
ALL_CPPFLAGS = -I. -I$(BUILD) -D_GNU_SOURCE $(CPPFLAGS)
# The interpreter must round as compiled programs do, so nothing is fused behind its back.
ALL_CFLAGS = -std=gnu11 -fPIC -fvisibility=hidden -ffp-contract=off -fno-strict-aliasing -pthread $(WARNINGS) $(CFLAGS) \
             $(if $(SANITIZE),-fsanitize=$(SANITIZE) -fno-sanitize-recover=all)
JANSSON = $(if $(STATIC),-l:libjansson.a,-ljansson)
LIBUV   = $(if $(STATIC),-l:libuv_a.a,-luv)
LIBS    = $(LIBUV) $(JANSSON) -ldl -lm

objects  = $(patsubst %.c,$(BUILD)/%.o,$(wildcard $(1)))
PROTOCOL = $(call objects,protocol/*/*.c)
DEVICE   = $(call objects,device/*/*.c)
DAEMON   = $(filter-out %/main.o,$(call objects,daemon/*.c daemon/*/*.c))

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

include $(wildcard device/*.mk scripts/*.mk tests/*.mk)
-include $(wildcard $(BUILD)/*/*.d $(BUILD)/*/*/*.d)
