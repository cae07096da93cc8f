"""Names all in a GGUF file that the model would ignore or could not run, before any wait."""

from __future__ import annotations

import re
from collections.abc import Iterator
from typing import NamedTuple

from uopd.library import UopdError
from uopd.llm.header import Header
from uopd.llm.rope import SCALINGS
from uopd.llm.vocabulary import SPLITS

FORMATS = "F32 F16 BF16 Q4_0 Q4_1 Q5_0 Q5_1 Q8_0 Q4_K Q5_K Q6_K IQ2_S IQ3_XXS IQ3_S IQ4_XS MXFP4"


class Part(NamedTuple):
    """A part of a block, with the tensors and settings that the model takes for it. A tensor's name
    is given without `.weight`."""

    tensors: str
    settings: str = ""


COMMON = Part(
    "token_embd output output_norm rope_freqs attn_norm ffn_norm attn_q attn_output "
    "ffn_gate ffn_up ffn_down",
    "vocab_size context_length embedding_length block_count feed_forward_length "
    "attention.head_count attention.head_count_kv attention.key_length attention.value_length "
    "attention.layer_norm_rms_epsilon rope.freq_base rope.dimension_count nextn_predict_layers",
)
ATTENTION = Part(
    "attn_k attn_v attn_q.bias attn_k.bias attn_v.bias attn_q_norm attn_k_norm",
    "rope.scaling.type rope.scaling.factor rope.scale_linear rope.scaling.original_context_length "
    "rope.scaling.finetuned rope.scaling.attn_factor",
)
LATENT_ATTENTION = Part(
    "attn_q_a attn_q_a_norm attn_q_b attn_kv_a_mqa attn_kv_a_norm attn_k_b attn_v_b",
    "attention.q_lora_rank attention.kv_lora_rank attention.key_length_mla "
    "attention.value_length_mla",
)
EXPERTS = Part(
    "ffn_gate_inp ffn_gate_exps ffn_up_exps ffn_down_exps",
    "expert_count expert_used_count expert_feed_forward_length",
)
SHARED_EXPERTS = Part(
    "ffn_gate_shexp ffn_up_shexp ffn_down_shexp ffn_gate_inp_shexp exp_probs_b.bias",
    "expert_shared_count expert_shared_feed_forward_length leading_dense_block_count "
    "expert_weights_scale expert_weights_norm expert_gating_func",
)
DELTA_RULE = Part(
    "post_attention_norm attn_qkv attn_gate ssm_conv1d ssm_dt.bias ssm_a ssm_alpha ssm_beta "
    "ssm_norm ssm_out",
    "ssm.conv_kernel ssm.state_size ssm.group_count ssm.time_step_rank ssm.inner_size "
    "full_attention_interval rope.dimension_sections",  # which are all alike for text
)
KIMI_DELTA_RULE = Part(
    "attn_k attn_v ssm_conv1d_q ssm_conv1d_k ssm_conv1d_v ssm_f_a ssm_f_b ssm_g_a ssm_g_b "
    "ssm_dt.bias ssm_a ssm_beta ssm_norm",
    "ssm.conv_kernel kda.head_dim",
)

ARCHITECTURES = {
    "llama": [ATTENTION],
    "qwen2": [ATTENTION],
    "qwen3": [ATTENTION],
    "qwen3moe": [ATTENTION, EXPERTS],
    "olmoe": [ATTENTION, EXPERTS],
    "glm4moe": [ATTENTION, EXPERTS, SHARED_EXPERTS, Part("post_attention_norm")],
    "deepseek2": [LATENT_ATTENTION, EXPERTS, SHARED_EXPERTS],
    "qwen35": [ATTENTION, DELTA_RULE],
    "qwen35moe": [ATTENTION, DELTA_RULE, EXPERTS, SHARED_EXPERTS],
    "kimi-linear": [LATENT_ATTENTION, KIMI_DELTA_RULE, EXPERTS, SHARED_EXPERTS],
}
# Any architecture may have these settings, with values at which they change nothing.
IDLE = {
    "attention.causal": True,
    "expert_count": 0,
    "expert_used_count": 0,
    "expert_group_count": 1,
    "expert_group_used_count": 1,
    "rope.scaling.type": "none",
}


def check(header: Header) -> None:
    """Raises UopdError, with a line for each kind of obstacle."""
    if header.architecture not in ARCHITECTURES:
        known = ", ".join(ARCHITECTURES)
        raise UopdError(f'its architecture is "{header.architecture}"; uopd.llm runs {known}')
    if obstacles := [*of_model(header), *of_vocabulary(header)]:
        raise UopdError("\n".join(obstacles))


def of_model(header: Header) -> Iterator[str]:
    parts = [COMMON, *ARCHITECTURES[header.architecture]]
    if header.settings.get("split.count", 1) > 1:
        yield "it is one of several parts; join them with `llama-gguf-split --merge`"
    if formats := {each.kind.name for each in header.tensors.values()} - {*FORMATS.split()}:
        yield f"it has weights in {listed(formats)}; uopd.llm reads {', '.join(FORMATS.split())}"
    if tensors := {*stems(header)} - {name for part in parts for name in part.tensors.split()}:
        yield f"the model would ignore its tensors {listed(tensors)}"
    prefix = f"{header.architecture}."
    given = {key.removeprefix(prefix) for key in header.settings if key.startswith(prefix)}
    given -= {key for key, value in IDLE.items() if header.own(key) == value}
    if settings := given - {key for part in parts for key in part.settings.split()}:
        yield f"the model would ignore its settings {listed({prefix + key for key in settings})}"
    if (scaling := header.own("rope.scaling.type", "none")) not in SCALINGS:
        yield f'its RoPE is scaled by "{scaling}"; uopd.llm has {", ".join(SCALINGS)}'


def stems(header: Header) -> Iterator[str]:
    """Yields tensors' names without their blocks. The last blocks may be for drafting tokens, and
    change no result."""
    blocks = header.own("block_count", 0) - header.own("nextn_predict_layers", 0)
    for name in header.tensors:
        block = re.match(r"blk\.(\d{1,9})\.", name)
        if block is None or int(block[1]) < blocks:
            yield name[block.end() if block else 0 :].removesuffix(".weight")
        elif int(block[1]) >= header.own("block_count", 0):
            yield name


def of_vocabulary(header: Header) -> Iterator[str]:
    model, split = (header.settings.get(f"tokenizer.ggml.{key}") for key in ("model", "pre"))
    if model != "gpt2":
        name = "SentencePiece" if model == "llama" else f'of the kind "{model}"'
        yield f"its vocabulary is {name}; uopd.llm reads byte-level BPE"
    elif split not in SPLITS:
        yield f'its pre-tokenizer is "{split}"; uopd.llm has {", ".join(SPLITS)}'


def listed(names: set[str], most: int = 12) -> str:
    return ", ".join(sorted(names)[:most]) + (" and more" if len(names) > most else "")
