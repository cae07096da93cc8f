"""Turns an ONNX file into a saved model, and checks it against a reference runtime.

    graph, support             read the file, and name all in it that cannot run
    samples, reference         seeded inputs, and what the file gives for them
    sizes                      the sizes that the model can take together
    interpreter, operators     the graph as tinygrad's Tensors
    entries, guards            one step for each set of sizes, which refuses bad indices
    rehearsal                  has other processes compile the later sets meanwhile
    tolerance, checks          whether results agree, also when padded or run together
    conversion, command        all of that in order, and from the shell

docs/onnx.md is the manual.
"""

import importlib.util

if _missing := [name for name in ("onnx", "onnxruntime") if not importlib.util.find_spec(name)]:
    raise ImportError(f"uopd.onnx needs {' and '.join(_missing)}; run: pip install 'uopd[onnx]'")

from uopd.onnx.command import main
from uopd.onnx.conversion import convert

__all__ = ["convert", "main"]
