"""The gated delta rule of hybrid models, for one token and for chunks of a prompt.

Each head has a state S, with a row for each value and a column for each key. At each token

    S = S * exp(g)            g is a decay for the head, or one for each column
    u = beta * (v - S k)
    S = S + u k'
    o = S q

A chunk's u follow from its first state by one triangular system, so a prompt takes only matmuls.
"""

from __future__ import annotations

import functools
import math
import operator

from tinygrad import Tensor, UOp
from tinygrad.llm.model import GatedDeltaNetBlock

from uopd.llm.feed_forward import FeedForward

CHUNK = 64


def one_token(
    state: Tensor, q: Tensor, k: Tensor, v: Tensor, beta: Tensor, g: Tensor
) -> tuple[Tensor, Tensor]:
    """Returns the outputs and the new state. All but the state have the axes (head, token, width).
    The output comes from the old state, and so need not wait for the new one."""
    decayed = state * g.exp()
    of_k, of_q = ((decayed * each).sum(-1).contiguous().unsqueeze(1) for each in (k, q))
    u = beta * (v - of_k)
    return of_q + u * (q * k).sum(-1, keepdim=True), decayed + u.reshape(u.shape[0], -1, 1) * k


def in_chunks(
    state: Tensor, q: Tensor, k: Tensor, v: Tensor, beta: Tensor, g: Tensor
) -> tuple[Tensor, Tensor]:
    """Does what `one_token` would for each token in turn."""
    size = math.gcd(CHUNK, int(q.shape[1]))
    q, k, v, beta, g = (each.unflatten(1, (-1, size)).contiguous() for each in (q, k, v, beta, g))
    g = g.cumsum(2).contiguous()  # the decay since the chunk's start
    last = g[:, :, -1:]
    solver = (inverse(beta * overlaps(k, k, g)) * beta.transpose(2, 3)).contiguous()
    fresh = (solver @ v).contiguous()  # u, if the state were zero
    probes = (solver @ (k * g.exp())).contiguous()
    queries, remaining = (q * g.exp()).contiguous(), (k * (last - g).exp()).contiguous()
    mixing, outputs = overlaps(q, k, g), []
    for chunk in range(int(q.shape[1])):
        u = (fresh[:, chunk] - probes[:, chunk] @ state.transpose(1, 2)).contiguous()
        earlier = queries[:, chunk] @ state.transpose(1, 2)
        outputs.append((earlier + mixing[:, chunk] @ u).contiguous())
        state = state * last[:, chunk].exp() + u.transpose(1, 2) @ remaining[:, chunk]
        state = state.contiguous()
    return Tensor.cat(*outputs, dim=1), state


def overlaps(x: Tensor, k: Tensor, g: Tensor) -> Tensor:
    """Returns each token's x times each k up to its own, as that has decayed in between."""
    token = Tensor.arange(x.shape[2])
    is_past = (token[None, :] <= token[:, None])[..., None]
    decay = is_past.where(g.unsqueeze(3) - g.unsqueeze(2), -math.inf).exp()
    return (x.unsqueeze(3) * k.unsqueeze(2) * decay).sum(-1).contiguous()


def inverse(matrix: Tensor) -> Tensor:
    """Inverts the identity plus what lies below the diagonal. The inverses of blocks along the
    diagonal give those of blocks twice as large. A series of powers would cancel."""
    token = Tensor.arange(matrix.shape[-1])
    row, column = token[:, None], token[None, :]

    def corners(size: int) -> Tensor:
        return ((row // size % 2 == 1) & (column // size == row // size - 1)).where(matrix, 0)

    result = (row == column).float() - corners(1)
    for level in range(1, int(matrix.shape[-1]).bit_length() - 1):
        result = result.contiguous()
        result = result - (result @ corners(1 << level)).contiguous() @ result
    return result


class DeltaBlock(FeedForward, GatedDeltaNetBlock):
    """tinygrad's block unrolls a prompt's tokens, and decays Kimi's state along the wrong axis."""

    def __call__(self, x: Tensor, start_pos: int | UOp) -> Tensor:
        self._init_state(x)  # type: ignore[no-untyped-call]
        mixed, window, state = self.mix(self.attn_norm(x))
        x = (x + mixed).contiguous()
        x = (x + self._feed_forward(self.ffn_norm(x))).contiguous()
        return x.realize(self.conv_state.assign(window), self.recurrent_state.assign(state))

    def mix(self, x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Returns what stands for attention, the convolution's next window, and the next state."""
        x, count, room = x[0], x.shape[1], x.max_shape[1]
        is_kimi = hasattr(self, "ssm_g_a")

        def by_head(values: Tensor, heads: int = self.num_v_heads) -> Tensor:
            """A token past the `count` has zeros, and so changes no state."""
            return values.pad_to((room, values.shape[1])).reshape(room, heads, -1).transpose(0, 1)

        def normalised(values: Tensor) -> Tensor:
            values = by_head(values, self.num_k_heads)
            scale = (values.square().sum(-1, keepdim=True) + self.config.norm_eps).rsqrt()
            return (values * scale).repeat(self.num_v_heads // self.num_k_heads, 1, 1)

        arrived = self.attn_qkv(x).contiguous().pad_to((room, self.conv_channels))
        window = self.conv_state[0].cat(arrived).contiguous()
        taps = self.ssm_conv1d["weight"].reshape(self.conv_channels, -1).T
        terms = (window[at : at + room] * taps[at] for at in range(self.ssm_conv_kernel))
        mixed = functools.reduce(operator.add, terms)
        widths = [self.q_dim, self.q_dim, self.conv_channels - 2 * self.q_dim]
        q, k, v = mixed.silu().contiguous().split(widths, dim=1)

        rate = self.ssm_f_b(self.ssm_f_a(x)) if is_kimi else self.ssm_alpha(x)
        g = by_head((rate + self.ssm_dt["bias"]).softplus().contiguous())
        beta = by_head(self.ssm_beta(x).sigmoid().contiguous())
        rule = one_token if room == 1 else in_chunks
        q, k = normalised(q) * self.head_k_dim**-0.5, normalised(k)
        g = g * self.ssm_a.reshape(-1, 1, 1)
        outputs, state = rule(self.recurrent_state[0], q, k, by_head(v), beta, g)

        gate = self.ssm_g_b(self.ssm_g_a(x)).sigmoid() if is_kimi else self.attn_gate(x).silu()
        outputs = self.ssm_norm(outputs.contiguous()).transpose(0, 1).reshape(room, -1)[:count]
        kept = window[count : count + self.ssm_conv_kernel - 1]
        return self.ssm_out(outputs * gate.contiguous())[None], kept[None], state[None]
