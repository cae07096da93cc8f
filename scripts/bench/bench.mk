# The demo, the benchmark and tinygrad's own suite. ARGS goes to the script: try ARGS=--help.

RUN_SCRIPT = UOPD_LIBRARY=$(abspath $(BUILD))/libuopd.so $(PYTHON)

.PHONY: demo bench bench-sharing conformance
demo: prepared
	@$(RUN_SCRIPT) -m scripts.examples.demo $(ARGS)

bench: prepared
	@$(RUN_SCRIPT) -m scripts.bench $(ARGS)

bench-sharing: prepared
	@$(RUN_SCRIPT) -m scripts.bench.sharing $(ARGS)

conformance: prepared
	$(if $(TINYGRAD_SRC),,$(error name a checkout of tinygrad: make conformance TINYGRAD_SRC=path))
	$(PYTHON) -m pip install --quiet --disable-pip-version-check --editable '.[conformance]'
	@$(RUN_SCRIPT) -m scripts.conformance $(TINYGRAD_SRC) $(ARGS)
