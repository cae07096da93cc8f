# ONNX's own backend tests, through convert, save and load. ARGS goes to the script.

.PHONY: onnx-backend-tests
onnx-backend-tests: prepared
	@UOPD_LIBRARY=$(abspath $(BUILD))/libuopd.so $(PYTHON) -m scripts.onnx_backend_tests $(ARGS)
