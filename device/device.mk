# The device source that the daemon embeds. A unit is compiled after base, its target, and block.
EMBEDDED = $(BUILD)/embedded
kernel_files = $(patsubst %,device/kernel/%.h,$(1))

$(EMBEDDED)/base.txt: $(call kernel_files,abi matrix_forms)
$(EMBEDDED)/block.txt: $(call kernel_files,arithmetic pause block)
$(EMBEDDED)/worker.txt: protocol/wire/ops.h \
  $(call kernel_files,evaluate interpreter workgroup dispatcher prefetcher copy worker)
$(EMBEDDED)/target_cpu.txt: device/kernel/target_cpu.h
$(EMBEDDED)/target_cuda.txt: $(call kernel_files,target_cuda hopper stage_hopper)
$(EMBEDDED)/target_hip.txt: device/kernel/target_hip.h
$(EMBEDDED)/%.txt:
	@mkdir -p $(@D)
	sed '/^#include "/d' $^ > $@

$(BUILD)/device/compile/embedded.o: \
  $(patsubst %,$(EMBEDDED)/%.txt,base block worker target_cpu target_cuda target_hip)
ALL_CPPFLAGS += -DEMBEDDED_FOLDER='"$(EMBEDDED)"'
