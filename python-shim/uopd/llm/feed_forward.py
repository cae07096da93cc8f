"""The feed-forward half of a block, dense or of experts, in fewer kernels than tinygrad's takes."""

from __future__ import annotations

import functools
from collections.abc import Callable

from tinygrad import Tensor
from tinygrad.llm.model import ExpertGating, FFNBlock

Layer = Callable[[Tensor], Tensor]

GATINGS: dict[ExpertGating, Layer] = {
    ExpertGating.SOFTMAX: lambda logits: logits.softmax(-1),
    ExpertGating.SIGMOID: Tensor.sigmoid,
    ExpertGating.SOFTMAX_WEIGHT: lambda logits: logits,  # whose softmax is over the chosen
    ExpertGating.SQRT_SOFTPLUS: lambda logits: logits.softplus().sqrt(),
}


def gated(x: Tensor, gate: Layer, up: Layer, down: Layer) -> Tensor:
    return down(gate(x).silu() * up(x))


def places_of(scores: Tensor, count: int) -> Tensor:
    """Says, for each of the first `count` places, which expert has it. Of equals the first wins."""
    expert = Tensor.arange(scores.shape[-1])
    own, other = scores.unsqueeze(-1), scores.unsqueeze(-2)
    is_ahead = (other > own) | ((other == own) & (expert[None, :] < expert[:, None]))
    return is_ahead.sum(-1).contiguous().unsqueeze(-2) == Tensor.arange(count)[:, None]


class FeedForward(FFNBlock):
    def _feed_forward(self, x: Tensor) -> Tensor:
        if not hasattr(self, "ffn_gate_exps"):
            return gated(x, self.ffn_gate, self.ffn_up, self.ffn_down)
        chosen, weights = self.route(x)
        layers = self.ffn_gate_exps, self.ffn_up_exps, self.ffn_down_exps
        results = gated(x.unsqueeze(2), *(functools.partial(each, chosen) for each in layers))
        result = (results.contiguous() * weights.unsqueeze(-1)).sum(2)
        if not hasattr(self, "ffn_gate_shexp"):
            return result
        shared = gated(x, self.ffn_gate_shexp, self.ffn_up_shexp, self.ffn_down_shexp)
        if hasattr(self, "ffn_gate_inp_shexp"):
            shared = (
                shared * (x * self.ffn_gate_inp_shexp["weight"]).sum(-1, keepdim=True).sigmoid()
            )
        return result + shared

    def route(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """Returns each token's experts, and their weights."""
        config, has_bias = self.config, hasattr(self, "exp_probs_b")
        gating = config.expert_gating_func
        if gating is ExpertGating.SOFTMAX and config.norm_topk_prob and not has_bias:
            gating = ExpertGating.SOFTMAX_WEIGHT
        scores = GATINGS[gating](self.ffn_gate_inp(x)).contiguous()
        order = (scores + self.exp_probs_b["bias"]).contiguous() if has_bias else scores
        places = places_of(order, config.num_experts_per_tok)
        chosen = places.where(Tensor.arange(config.num_experts), 0).sum(-1).contiguous()
        weights = places.where(scores.unsqueeze(-2), 0).sum(-1).contiguous()
        if gating is ExpertGating.SOFTMAX_WEIGHT:
            weights = weights.softmax(-1)
        elif config.norm_topk_prob:
            weights = weights / weights.sum(-1, keepdim=True)
        return chosen, (weights * config.routed_scaling_factor).contiguous()
