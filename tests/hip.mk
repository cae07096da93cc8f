# make test-hip                     the hip device, with AMD's compiler and a stand-in runtime
# make test-hip TINYGRAD_SRC=path   also runs its machine code in that checkout's AMD emulator
# make test-hip CLANG=path          compiles with that clang, as a later ROCm would
#
# ROCM names another ROCm's folder to compile with, and HIP_INCLUDE other headers to compare with.

ROCM        ?= $(if $(wildcard /opt/rocm/lib/libhiprtc.so),/opt/rocm,$(VENV)/rocm)
HIP_INCLUDE ?= $(VENV)/hip-headers/usr/include
STAND_IN     = $(BUILD)/stand-in.so
CAN_TEST_HIP = $(wildcard $(ROCM)/lib/libhiprtc.so)$(shell command -v micromamba)
WHY_NOT_HIP  = there is no ROCm: name one with ROCM=path, or install micromamba to fetch one
TEST_TARGETS += $(if $(CAN_TEST_HIP),test-hip,skip-hip)

$(VENV)/rocm/lib/libhiprtc.so:
	$(if $(CAN_TEST_HIP),,$(error $(WHY_NOT_HIP)))
	micromamba create --quiet --yes --prefix $(abspath $(VENV)/rocm) --channel conda-forge \
	  hip-runtime-amd=6.3.3 rocm-comgr rocm-device-libs

# Unpacked and not installed, since the package would bring a whole runtime.
$(VENV)/hip-headers/usr/include/hip/hip_runtime_api.h:
	mkdir -p $(VENV)/hip-headers
	cd $(VENV)/hip-headers && apt-get download -qq libamdhip64-dev && dpkg-deb --extract *.deb .

$(STAND_IN): $(call objects,tests/hip/*.c)
	$(CC) $(ALL_CFLAGS) $(LDFLAGS) -shared $^ -lm -o $@

$(BUILD)/stand-in-hiprtc.so: tests/hip/stand_ins/hiprtc.c
	$(CC) $(CFLAGS) -fPIC -shared $< -ldl -o $@
$(BUILD)/tests/hip/stand_ins/%.tidy $(BUILD)/tests/hip/stand_ins/%.o: \
  WARNINGS += -Wno-missing-prototypes

.PHONY: test-hip skip-hip
skip-hip:
	@echo "SKIPPED test-hip: $(WHY_NOT_HIP)"

test-hip: prepared $(STAND_IN) $(ROCM)/lib/libhiprtc.so \
          $(HIP_INCLUDE)/hip/hip_runtime_api.h $(if $(CLANG),$(BUILD)/stand-in-hiprtc.so)
	$(CXX) -std=c++17 -fsyntax-only -I. -isystem $(HIP_INCLUDE) tests/hip/declarations.cpp
	$(TEST_ENVIRONMENT) STAND_IN=$(abspath $(STAND_IN)) ROCM=$(abspath $(ROCM)) \
	  TINYGRAD_SRC=$(abspath $(TINYGRAD_SRC)) CLANG=$(abspath $(CLANG)) \
	  $(PYTHON) -m pytest -n 3 --dist loadgroup tests/hip $(PYTEST_FLAGS)
