# make install, make uninstall: PREFIX and DESTDIR as usual.     make wheel: dist/uopd-*.whl

PREFIX     ?= /usr/local
BINDIR     ?= $(PREFIX)/bin
LIBDIR     ?= $(PREFIX)/lib
INCLUDEDIR ?= $(PREFIX)/include
MANDIR     ?= $(PREFIX)/share/man
SYSTEM_UNITS ?= $(PREFIX)/lib/systemd/system
USER_UNITS   ?= $(PREFIX)/share/systemd/user
SYSUSERS     ?= $(PREFIX)/lib/sysusers.d

RELEASE = $(shell sed -n 's/.*UOPD_RELEASE "\(.*\)"/\1/p' daemon/cli/release.h)
FILL_IN = sed -e 's|/usr/local/bin|$(BINDIR)|; s|@LIBDIR@|$(LIBDIR)|' \
              -e 's|@INCLUDEDIR@|$(INCLUDEDIR)|; s|@RELEASE@|$(RELEASE)|'

# Each row is $(call ACTION,kind,source,destination), so that both targets read one list.
define INSTALLED_FILES
$(call $(1),program,$(BUILD)/uopd,$(BINDIR)/uopd)
$(call $(1),data,$(BUILD)/libuopd.so,$(LIBDIR)/libuopd.so.1)
$(call $(1),link,libuopd.so.1,$(LIBDIR)/libuopd.so)
$(call $(1),data,$(BUILD)/libuopd.a,$(LIBDIR)/libuopd.a)
$(call $(1),data,protocol/uopd.h,$(INCLUDEDIR)/uopd.h)
$(call $(1),text,scripts/packaging/uopd.pc.in,$(LIBDIR)/pkgconfig/uopd.pc)
$(call $(1),text,docs/uopd.1,$(MANDIR)/man1/uopd.1)
$(call $(1),text,scripts/packaging/systemd/system/uopd.service,$(SYSTEM_UNITS)/uopd.service)
$(call $(1),text,scripts/packaging/systemd/system/uopd.service,$(SYSTEM_UNITS)/uopd@.service)
$(call $(1),data,scripts/packaging/systemd/system/uopd.socket,$(SYSTEM_UNITS)/uopd.socket)
$(call $(1),data,scripts/packaging/systemd/system/uopd.socket,$(SYSTEM_UNITS)/uopd@.socket)
$(call $(1),text,scripts/packaging/systemd/user/uopd.service,$(USER_UNITS)/uopd.service)
$(call $(1),data,scripts/packaging/systemd/user/uopd.socket,$(USER_UNITS)/uopd.socket)
$(call $(1),data,scripts/packaging/systemd/sysusers.conf,$(SYSUSERS)/uopd.conf)
endef

install_program = install -D -m 755 $(1) $(2)
install_data    = install -D -m 644 $(1) $(2)
install_text    = $(install_data) && $(FILL_IN) -i $(2)
install_link    = ln -sf $(1) $(2)
install_file    = $(call install_$(1),$(2),"$(DESTDIR)$(3)")
remove_file     = rm -f "$(DESTDIR)$(3)"

.PHONY: install uninstall wheel
install: all
	@$(call INSTALLED_FILES,install_file)
	@if [ -z "$(DESTDIR)" ] && [ "$$(id -u)" = 0 ]; then ldconfig; fi
	@echo "installed uopd $(RELEASE) in $(DESTDIR)$(PREFIX)"

uninstall:
	@$(call INSTALLED_FILES,remove_file)

wheel: setup
	$(PYTHON) -m hatchling build --target wheel

# Debian's libjansson.a cannot go into a shared library, for its one reference to `stdin`. That
# serves only to name the stream in messages, so our copy refers to a null pointer instead.
JANSSON_ARCHIVE := $(call archive,libjansson.so,libjansson.a)
ifdef JANSSON_ARCHIVE
JANSSON = $(BUILD)/jansson.a
$(BUILD)/uopd $(BUILD)/libuopd.so $(BUILD)/unit-tests: | $(JANSSON)
$(JANSSON):
	@mkdir -p $(@D)
	objcopy --redefine-sym stdin=jansson_stdin $(JANSSON_ARCHIVE) $@
	echo 'void *jansson_stdin;' | $(CC) -fPIC -xc -c - -o $(BUILD)/jansson_stdin.o
	$(AR) rs $@ $(BUILD)/jansson_stdin.o
endif
