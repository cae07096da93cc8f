"""Runs a function of Tensors in each of the ways that users can."""

from tinygrad import TinyJit

import uopd


def every_way(function, **tensors):
    """The function gives realised Tensors by name. This gives their arrays for each way."""

    def arrays(results):
        return {name: tensor.numpy() for name, tensor in results.items()}

    jit = TinyJit(function)
    eager = arrays(jit(**tensors))
    jit(**tensors)
    frozen = uopd.freeze(lambda: function(**tensors))
    return {"eager": eager, "replayed": arrays(jit(**tensors)), "frozen": frozen()}
