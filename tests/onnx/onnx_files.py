"""Small ONNX files from text, converted on a shared daemon and compared with ONNX Runtime."""

from __future__ import annotations

import numpy as np
import onnx
import onnxruntime
from onnx import helper, numpy_helper, parser

import uopd
from uopd.onnx import convert


def floats(*values):
    return np.array(values, np.float32)


def ints(*values):
    return np.array(values, np.int64)


def normal(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).standard_normal(shape).astype(np.float32)


class Files:
    def __init__(self, folder, daemon):
        self.source, self.saved, self.daemon = folder / "m.onnx", folder / "m.json", daemon

    def write(self, text, opset=20, **weights):
        """`text` is a graph's signature and body. A weight is an array or a TensorProto."""
        used = [domain for domain in ("own", "ai.onnx.preview.training") if f"{domain}." in text]
        imports = ", ".join([f'"": {opset}', *(f'"{domain}": 1' for domain in used)])
        model = parser.parse_model(f"<ir_version: 10, opset_import: [{imports}]> graph {text}")
        model.graph.initializer.extend(
            w if isinstance(w, onnx.TensorProto) else numpy_helper.from_array(np.asarray(w), name)
            for name, w in weights.items()
        )
        onnx.save(model, self.source)
        return self

    def write_body(self, body, inputs, opset=20, **weights):
        """Declares inputs like some arrays. The outputs are the values whose names start with y."""
        self.write(f"() => () {{ {body} }}", opset, **weights)
        model = onnx.load(self.source)
        for name, array in inputs.items():
            code = helper.np_dtype_to_tensor_dtype(array.dtype)
            model.graph.input.append(helper.make_tensor_value_info(name, code, array.shape))
        names = [name for node in model.graph.node for name in node.output if name.startswith("y")]
        model.graph.output.extend(map(helper.make_empty_tensor_value_info, names))
        onnx.save(onnx.shape_inference.infer_shapes(model), self.source)
        return self

    def convert(self, pad=False, **sizes):
        """Converts, saves and loads."""
        convert(self.source, sizes, pad).save(self.saved)
        return uopd.load(self.saved, self.daemon.socket)

    def expected(self, **inputs):
        options = onnxruntime.SessionOptions()
        options.log_severity_level, options.intra_op_num_threads = 4, 1
        session = onnxruntime.InferenceSession(self.source, options)
        names = [output.name for output in session.get_outputs()]
        return dict(zip(names, session.run(None, inputs), strict=True))

    def agree(self, model, /, **inputs):
        found, expected = model(**inputs), self.expected(**inputs)
        assert found.keys() == expected.keys()
        for name, right in expected.items():
            if right.dtype.kind == "f":
                np.testing.assert_allclose(found[name], right, 1e-4, 2e-5, strict=True)
            else:
                np.testing.assert_array_equal(found[name], right, strict=True)

    def check(self, body, inputs, opset=20, **weights):
        self.agree(self.write_body(body, inputs, opset, **weights).convert(), **inputs)
