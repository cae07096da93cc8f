# Programs that use libuopd as a stranger would: through its one header and the static library.

CLIENTS = $(BUILD)/run_model $(BUILD)/latency
all: $(CLIENTS)

$(BUILD)/run_model: scripts/examples/run_model.c
$(BUILD)/latency: scripts/bench/latency.c
$(CLIENTS): $(BUILD)/libuopd.a
	$(CC) -Iprotocol $(ALL_CFLAGS) $(LDFLAGS) $(filter %.c,$^) $(filter %.a,$^) $(JANSSON) -ldl -o $@
