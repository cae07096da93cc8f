"""Layers of real models at their real sizes, for compiling only: their Tensors hold nothing."""

from tinygrad import Device, Tensor, Variable, nn
from tinygrad.codegen import to_program
from tinygrad.llm.gguf import ggml_data_to_tensor
from tinygrad.uop.ops import Ops

from scripts.bench.sizes import LLM_1B
from scripts.bench.workloads import llama

Q4_K, Q8_0 = (12, 256, 144), (8, 32, 34)  # a GGUF type, and the weights and bytes of its block


def texts_of(tensors):
    """Gives the program of each of their kernels."""
    linear, _ = Tensor.linear_with_vars(*(each.contiguous() for each in tensors))
    kernels = [call.src[0] for call in linear.src if call.src[0].op is not Ops.COPY]
    return [to_program(kernel, Device.default.renderer).src[2].arg for kernel in kernels]


def empty(*shape, dtype="half"):
    return Tensor.empty(*shape, dtype=dtype)


def linear(m, n, k, dtype="half"):
    return [empty(m, k, dtype=dtype) @ empty(n, k, dtype=dtype).T]


def square(side, dtype="half"):
    return [empty(side, side, dtype=dtype) @ empty(side, side, dtype=dtype)]


def quantised(kind, tokens, dtype="float32", n=4096, k=2048):
    number, weights, size = kind
    data = empty(n * k // weights * size, dtype="uint8")
    matrix = ggml_data_to_tensor(data, n * k, number).reshape(n, k).half()
    return [empty(tokens, k, dtype=dtype) @ matrix.T]


def convolution(channels, side, taps):
    weights = empty(channels, channels, taps, taps)
    return [empty(32, channels, side, side).conv2d(weights, padding=taps // 2).relu()]


def bottleneck():
    x = empty(32, 512, 28, 28).conv2d(empty(128, 512, 1, 1)).relu()
    return [x.conv2d(empty(128, 128, 3, 3), padding=1).relu().conv2d(empty(512, 128, 1, 1))]


def attention(heads, length, width, dtype="half", causal=True):
    q, k, v = (empty(2, heads, length, width, dtype=dtype) for _ in "qkv")
    return [q.scaled_dot_product_attention(k, v, is_causal=causal)]


def attention_gradients():
    q, k, v, pull = (empty(2, 16, 1024, 64) for _ in range(4))
    result = q.scaled_dot_product_attention(k, v, is_causal=True)
    return [result, *result.gradient(q, k, v, gradient=pull)]


def decode_attention():
    length = Variable("length", 1, 4096).bind(100)
    k, v = (empty(1, 8, 4096, 64)[:, :, :length] for _ in "kv")
    return [empty(1, 32, 1, 64).scaled_dot_product_attention(k, v, enable_gqa=True)]


def embedding_gradient():
    table = empty(8192, 768, dtype="float32")
    rows = table[empty(4096, dtype="int32")]
    return rows.gradient(table, gradient=empty(4096, 768, dtype="float32"))


def language_model(most_tokens):
    """A step of one block of tinygrad's own, which takes up to so many tokens, as its app does."""
    model = llama(**{**LLM_1B, "blocks": 1})
    for weight in nn.state.get_parameters(model):
        weight.replace(empty(*weight.shape))
    at = Variable("start_pos", 0, model.max_context - 1).bind(5)
    count = Variable("toks", 1, most_tokens).bind(2) if most_tokens > 1 else 1
    tokens = empty(1, model.max_context, dtype="int32")[:, at : at + count]
    return [model.forward(tokens, at, empty(1, dtype="float32"))]


WORKLOADS = {
    "square matmul": lambda: square(4096),
    "linear layer": lambda: linear(4096, 3072, 768),
    "float32 matmul": lambda: square(2048, "float32"),
    "token in half": lambda: linear(1, 8192, 2048),
    "token in Q4_K": lambda: quantised(Q4_K, 1),
    "token in Q8_0": lambda: quantised(Q8_0, 1),
    "8 tokens in Q4_K and half": lambda: quantised(Q4_K, 8, "half"),
    "32 tokens in Q4_K": lambda: quantised(Q4_K, 32, n=8192),
    "prompt in Q4_K": lambda: quantised(Q4_K, 512),
    "prompt in Q4_K and half": lambda: quantised(Q4_K, 512, "half"),
    "deep prompt in Q4_K and half": lambda: quantised(Q4_K, 512, "half", k=14336),
    "3x3 convolution": lambda: convolution(128, 28, 3),
    "1x1 convolution": lambda: convolution(256, 16, 1),
    "bottleneck": bottleneck,
    "causal attention": lambda: attention(16, 2048, 64),
    "float32 attention": lambda: attention(12, 512, 64, "float32", causal=False),
    "attention's gradients": attention_gradients,
    "decode attention": decode_attention,
    "layer norm": lambda: [empty(4096, 768, dtype="float32").layernorm()],
    "transpose": lambda: [empty(4096, 4096).T],
    "embedding's gradient": embedding_gradient,
}
