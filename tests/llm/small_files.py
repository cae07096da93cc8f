"""Writes small GGUF files of each architecture, with seeded weights and a token for each byte."""

import gguf
import numpy as np
from tokenizers import pre_tokenizers

DIM, HEADS, HEAD, HIDDEN, EXPERTS = 32, 4, 16, 64, 4
TOKENS = [*sorted(pre_tokenizers.ByteLevel.alphabet()), "ab", "<|im_start|>", "<|im_end|>"]
END = len(TOKENS) - 1
TEMPLATE = """{% for message in messages %}
{% if message.content == 'no' %}{{ raise_exception('it will not have that') }}{% endif %}
<|im_start|>{{ message.role }}: {{ message.content }}<|im_end|>{% endfor %}<|im_start|>"""


def attention(gated=False, biases=False, norms=None):
    wide, narrow = HEADS * HEAD, 2 * HEAD
    found = {"attn_q": (wide * (1 + gated), DIM), "attn_output": (DIM, wide)}
    found |= {"attn_k": (narrow, DIM), "attn_v": (narrow, DIM)}
    if biases:
        found |= {"attn_q.bias": (wide,), "attn_k.bias": (narrow,), "attn_v.bias": (narrow,)}
    return found | ({"attn_q_norm": (norms,), "attn_k_norm": (norms,)} if norms else {})


def square_attention(**more):
    """Some architectures have no say in their heads' width."""
    return dict.fromkeys(("attn_q", "attn_k", "attn_v", "attn_output"), (DIM, DIM)) | more


def feed_forward(ending="", *count):
    inward = {f"ffn_{name}{ending}": (*count, HIDDEN, DIM) for name in ("gate", "up")}
    return inward | {f"ffn_down{ending}": (*count, DIM, HIDDEN)}


def delta_rule(kimi):
    inner = HEADS * HEAD
    common = {"ssm_a": (HEADS,), "ssm_beta": (HEADS, DIM), "ssm_norm": (HEAD,)}
    if not kimi:
        own = {"attn_qkv": (2 * inner, DIM), "attn_gate": (inner, DIM), "ssm_out": (DIM, inner)}
        rates = {"ssm_alpha": (HEADS, DIM), "ssm_dt.bias": (HEADS,)}
        return common | own | rates | {"ssm_conv1d": (2 * inner, 4)}
    own = {"ssm_a": (HEADS, 1), "ssm_dt.bias": (inner,), "attn_output": (DIM, inner)}
    for name in "qkv":
        own |= {f"attn_{name}": (inner, DIM), f"ssm_conv1d_{name}": (inner, 1, 4)}
    for name in "fg":
        own |= {f"ssm_{name}_a": (HEAD, DIM), f"ssm_{name}_b": (inner, HEAD)}
    return common | own


DENSE = feed_forward()
ROUTED = feed_forward("_exps", EXPERTS) | {"ffn_gate_inp": (EXPERTS, DIM)}
BIASED = ROUTED | feed_forward("_shexp") | {"exp_probs_b.bias": (EXPERTS,)}
GATED = ROUTED | feed_forward("_shexp") | {"ffn_gate_inp_shexp": (DIM,)}
LATENT = {
    "attn_kv_a_mqa": (32 + 8, DIM),
    "attn_kv_a_norm": (32,),
    "attn_k_b": (HEADS, 32, HEAD),
    "attn_v_b": (HEADS, HEAD, 32),
    "attn_output": (DIM, HEADS * HEAD),
}
LOW_RANK = {"attn_q_a": (16, DIM), "attn_q_a_norm": (16,), "attn_q_b": (HEADS * 24, 16)}

SQUARE = {"attention.head_count_kv": HEADS, "attention.key_length": 8, "attention.value_length": 8}
SQUARE |= {"rope.dimension_count": 8}
WITH_EXPERTS = {"expert_count": EXPERTS, "expert_used_count": 2}
WITH_EXPERTS |= {"expert_feed_forward_length": HIDDEN}
WITH_SHARED = WITH_EXPERTS | {"expert_shared_count": 1, "leading_dense_block_count": 1}
WITH_SHARED |= {"expert_weights_scale": 1.5, "expert_gating_func": 2, "expert_weights_norm": True}
WITH_LATENT = {"attention.head_count_kv": 1, "attention.kv_lora_rank": 32}
WITH_LATENT |= {"attention.key_length": 40, "attention.value_length": 32, "rope.dimension_count": 8}
WITH_LATENT |= {"attention.key_length_mla": 24, "attention.value_length_mla": HEAD}
HYBRID = {"ssm.conv_kernel": 4, "ssm.state_size": HEAD, "ssm.group_count": HEADS // 2}
HYBRID |= {"ssm.time_step_rank": HEADS, "ssm.inner_size": HEADS * HEAD}
HYBRID |= {"full_attention_interval": 2, "rope.dimension_count": 8}
HYBRID |= {"rope.dimension_sections": [2, 1, 1, 0]}
YARN = {"rope.scaling.type": "yarn", "rope.scaling.factor": 4.0}
YARN |= {"rope.scaling.original_context_length": 64}

# For each case: its architecture, its own settings, and the tensors of each block.
CASES = {
    "llama": ("llama", {}, [attention() | DENSE]),
    "rope_freqs": ("llama", {}, [attention() | DENSE]),
    "linear": (
        "llama",
        {"rope.scaling.type": "linear", "rope.scaling.factor": 4.0},
        [attention() | DENSE],
    ),
    "yarn": ("qwen3", YARN, [attention(norms=HEAD) | DENSE]),
    "qwen2": (
        "qwen2",
        SQUARE,
        [square_attention(**{f"attn_{name}.bias": (DIM,) for name in "qkv"}) | DENSE],
    ),
    "qwen3moe": ("qwen3moe", WITH_EXPERTS, [attention(norms=HEAD) | ROUTED]),
    "olmoe": (
        "olmoe",
        SQUARE | WITH_EXPERTS,
        [square_attention(attn_q_norm=(DIM,), attn_k_norm=(DIM,)) | ROUTED],
    ),
    "glm4moe": (
        "glm4moe",
        WITH_SHARED | {"rope.dimension_count": 8},
        [attention(biases=True, norms=HEAD) | rest for rest in (DENSE, BIASED)],
    ),
    "deepseek2": (
        "deepseek2",
        WITH_SHARED | WITH_LATENT | {"attention.q_lora_rank": 16},
        [LATENT | LOW_RANK | rest for rest in (DENSE, BIASED)],
    ),
    "qwen35": ("qwen35", HYBRID, [delta_rule(False) | DENSE, attention(True, norms=HEAD) | DENSE]),
    "qwen35moe": (
        "qwen35moe",
        HYBRID | WITH_EXPERTS | {"expert_shared_feed_forward_length": HIDDEN},
        [delta_rule(False) | GATED, attention(True, norms=HEAD) | GATED],
    ),
    "kimi-linear": (
        "kimi-linear",
        WITH_SHARED
        | WITH_LATENT
        | {"attention.head_count_kv": [0, 1], "ssm.conv_kernel": 4, "kda.head_dim": HEAD},
        [delta_rule(True) | DENSE, LATENT | {"attn_q": (HEADS * 24, DIM)} | BIASED],
    ),
}


def values_of(name, shape, random):
    """All are halves, so that no reader rounds them."""
    values = random.standard_normal(shape) / shape[-1] ** 0.5
    if "norm" in name:
        values += 1
    if name.endswith("ssm_a"):
        values = -abs(values) / 4
    return values.astype(np.float16).astype(np.float32)


def write(path, case, architecture=None, settings=(), tensors=(), vocabulary=()):
    """The keywords replace parts of the case's file. A None leaves one out."""
    usual, own, blocks = CASES[case]
    architecture = architecture or usual
    own = {
        "context_length": 256,
        "block_count": len(blocks),
        "embedding_length": DIM,
        "feed_forward_length": HIDDEN,
        "attention.head_count": HEADS,
        "attention.head_count_kv": 2,
        "attention.key_length": HEAD,
        "attention.value_length": HEAD,
        "attention.layer_norm_rms_epsilon": 1e-5,
        "rope.freq_base": 1e4,
        **own,
        **dict(settings),
    }
    words = {"ggml.model": "gpt2", "ggml.pre": "smollm", "ggml.tokens": TOKENS}
    words |= {"ggml.merges": ["a b"], "ggml.token_type": [1] * (END - 1) + [3, 3]}
    words |= {"ggml.eos_token_id": END, "chat_template": TEMPLATE, **dict(vocabulary)}
    writer = gguf.GGUFWriter(path, architecture)
    for prefix, values in (architecture, own), ("tokenizer", words):
        for key, value in values.items():
            if type(value) is int:
                writer.add_uint32(f"{prefix}.{key}", value)
            elif value is not None:
                writer.add_key_value(f"{prefix}.{key}", value, gguf.GGUFValueType.get_type(value))

    second = "post_attention_norm" if usual.startswith(("qwen35", "glm4")) else "ffn_norm"
    shapes = {"token_embd": (len(TOKENS), DIM), "output": (len(TOKENS), DIM), "output_norm": (DIM,)}
    for number, block in enumerate(blocks):
        block = {"attn_norm": (DIM,), second: (DIM,), **block}
        shapes |= {f"blk.{number}.{name}": shape for name, shape in block.items()}
    random = np.random.default_rng(0)
    arrays = {name: values_of(name, shape, random) for name, shape in shapes.items()}
    if case == "rope_freqs":
        arrays["rope_freqs"] = np.linspace(1, 8, HEAD // 2, dtype=np.float32)
    for name, array in (arrays | dict(tensors)).items():
        whole = name if name.endswith((".bias", "ssm_a")) else f"{name}.weight"
        if array is not None:
            array, kind = array if isinstance(array, tuple) else (array, None)
            writer.add_tensor(whole, array, raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path
