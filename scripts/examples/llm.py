"""Makes tinygrad's own language model, with random weights."""

from tinygrad.llm.model import Transformer, TransformerConfig

__all__ = ["Transformer", "llama"]


def llama(
    blocks: int,
    dim: int,
    hidden: int,
    heads: int,
    kv_heads: int,
    vocab: int,
    *,
    context: int = 512,
    rope_theta: float = 1e4,
    experts: int = 0,
    chosen_experts: int = 0,
) -> Transformer:
    """A model of the Llama family. Its weights are random, and not yet realized."""
    head = dim // heads
    config = TransformerConfig(
        num_blocks=blocks,
        dim=dim,
        hidden_dim=hidden,
        n_heads=heads,
        n_kv_heads=kv_heads,
        norm_eps=1e-5,
        vocab_size=vocab,
        head_dim=head,
        rope_theta=rope_theta,
        rope_dim=head,
        v_head_dim=head,
        max_context=context,
        num_experts=experts,
        num_experts_per_tok=chosen_experts,
    )
    return Transformer(config)
