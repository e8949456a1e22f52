"""The kinds of operator in FlashInfer-Bench and SOL-ExecBench, each with the mistakes that its kernels make.

An operator is written once. Its `Style` says how it rounds and adds, and which mistake it makes, if any.
"""

import dataclasses
import inspect

import torch
from torch.nn.functional import silu, softplus

TILE = 16
N = "n"  # the var axis: rows or tokens
OPERATORS = {}


@dataclasses.dataclass(frozen=True)
class Style:
    wide: torch.dtype
    """What it computes in."""
    narrow: torch.dtype | None = None
    """What it rounds intermediates to."""
    tiles: bool = False
    """Whether it adds up tile by tile, from the last."""
    flaw: str = ""

    def keep(self, x):
        return x.to(self.narrow).to(x.dtype) if self.narrow else x

    def dot(self, a, b):
        if not self.tiles:
            return a @ b
        return sum(x @ y for x, y in reversed([*zip(a.split(TILE, -1), b.split(TILE, -2), strict=True)]))

    def total(self, x):
        return self.dot(x, x.new_ones(x.shape[-1], 1))

    def softmax(self, x):
        weights = self.keep((x - x.amax(-1, keepdim=True)).exp())
        return weights / self.total(weights)


@dataclasses.dataclass(frozen=True)
class Operator:
    function: object
    output: tuple
    flaws: tuple
    inputs: dict
    """Their shapes, by name."""


def operator(output, *flaws):
    """Add an operator, whose parameters are annotated with their shapes."""

    def add(function):
        OPERATORS[function.__name__] = Operator(function, output, flaws, inspect.get_annotations(function))
        return function

    return add


@operator((N, 48), "drops the last tile", "adds one product twice")
def gemm(s, a: (N, 2048), b: (48, 2048)):
    end = -TILE if s.flaw == "drops the last tile" else None
    return s.dot(a[:, :end], b[:, :end].mT) + (s.flaw == "adds one product twice") * a[:, :1] * b[:, 0]


@operator((N, 1024), "ignores the residual", "subtracts the mean", "sums half of the row")
def rmsnorm(s, x: (N, 1024), residual: (N, 1024), gain: (1024,)):
    x = s.keep(x + residual * (s.flaw != "ignores the residual"))
    x = x - x.mean(-1, keepdim=True) * (s.flaw == "subtracts the mean")
    seen = x[:, :512] if s.flaw == "sums half of the row" else x
    return s.keep(x * (s.total(seen * seen) / seen.shape[-1] + 1e-6).rsqrt()) * gain


@operator((N, 512), "has another temperature", "normalises each half")
def softmax(s, x: (N, 512)):
    if s.flaw == "normalises each half":
        return torch.cat([s.softmax(half) / 2 for half in x.chunk(2, -1)], -1)
    return s.softmax(x * (1.1 if s.flaw else 1))


@operator((N, 128), "is one position on", "turns the other way", "has another base")
def rope(s, x: (N, 128)):
    base = 50_000 if s.flaw == "has another base" else 10_000
    positions = torch.arange(len(x), dtype=x.dtype)[:, None] + (s.flaw == "is one position on")
    angles = positions * base ** -(torch.arange(64, dtype=x.dtype) / 64)
    cos, sin = s.keep(angles.cos()), s.keep(angles.sin()) * (-1 if s.flaw == "turns the other way" else 1)
    left, right = x.chunk(2, -1)
    return torch.cat([s.keep(left * cos) - s.keep(right * sin), s.keep(right * cos) + s.keep(left * sin)], -1)


@operator((4, N, 64), "maps heads wrongly", "drops the last token", "reads a wrong page")
def gqa_paged(s, q: (4, N, 64), k: (2, 16, TILE, 64), v: (2, 16, TILE, 64)):
    heads = [0, 1, 0, 1] if s.flaw == "maps heads wrongly" else [0, 0, 1, 1]
    pages = [9, 2, 14, 7, 0, 5, 11, 4 if s.flaw == "reads a wrong page" else 3]
    k, v = (cache[heads][:, pages].flatten(1, 2)[:, : 121 - (s.flaw == "drops the last token")] for cache in (k, v))
    return s.dot(s.softmax(s.dot(q, k.mT) / 8), v)


@operator((N, 64), "sees one token ahead", "sees the sequence before")
def gqa_ragged(s, q: (N, 64), k: (N, 64), v: (N, 64)):
    at = torch.arange(len(q))
    hidden = at > at[:, None] + (s.flaw == "sees one token ahead")
    if s.flaw != "sees the sequence before":
        hidden |= at // 20 != at[:, None] // 20
    return s.dot(s.softmax((s.dot(q, k.mT) / 8).masked_fill(hidden, -torch.inf)), v)


@operator((N, 128), "ignores the positional part", "scales by the latent size")
def mla(s, q: (N, 160), cache: (200, 160)):
    end = 128 if s.flaw == "ignores the positional part" else None
    scale = (128 if s.flaw == "scales by the latent size" else 160) ** -0.5
    return s.dot(s.softmax(s.dot(q[:, :end], cache[:, :end].mT) * scale), cache[:, :128])


@operator((N, 64), "attends to padding", "is dense")
def sparse_attention(s, q: (N, 64), cache: (256, 64)):
    indices = torch.cat([torch.arange(60) * 37 % 256, torch.full((4,), -1)])
    keys = cache if s.flaw == "is dense" else cache[indices if s.flaw else indices[indices >= 0]]
    return s.dot(s.softmax(s.dot(q, keys.mT) / 8), keys)


@operator((N, 64), "does not renormalise", "takes one expert", "swaps gate and up")
def moe(s, x: (N, 64), scores: (N, 8), first: (8, 64, 128), second: (8, 64, 64)):
    order = scores.argsort(dim=-1, descending=True, stable=True)[:, : 1 if s.flaw == "takes one expert" else 2]
    shares = s.softmax(scores) * torch.zeros_like(scores).scatter(-1, order, 1)
    shares = shares if s.flaw == "does not renormalise" else shares / shares.sum(-1, keepdim=True)
    gate, up = s.keep(s.dot(x, first) / 8).chunk(2, -1)[:: -1 if s.flaw == "swaps gate and up" else 1]
    return (s.keep(s.dot(s.keep(silu(gate) * up), second) / 8) * shares.mT[..., None]).sum(0)


@operator((N, 32), "does not decay", "reads before it writes", "does not subtract what it knows")
def gated_delta_net(s, q: (N, 32), k: (N, 32), v: (N, 32), gates: (N, 2)):
    k, state, rows = s.keep(k * s.total(k * k).rsqrt()), q.new_zeros(32, 32), []
    for at, (decay, beta) in enumerate(gates):
        old = state = state * (1 if s.flaw == "does not decay" else (decay + 2).sigmoid())
        known = s.dot(k[at, None], state) * (s.flaw != "does not subtract what it knows")
        state = state + k[at, :, None] * s.keep(beta.sigmoid() * (v[at] - known))
        rows.append(s.dot(q[at, None], old if s.flaw == "reads before it writes" else state))
    return torch.cat(rows)


@operator((N, 64), "skips the softplus", "drops the skip connection")
def mamba_update(s, x: (N, 64), step: (N, 64), state: (N, 64, 32), b: (N, 32), c: (N, 32)):
    step = s.keep(step.abs() if s.flaw == "skips the softplus" else softplus(step))[..., None]
    state = s.keep(state * (-step).exp() + step * x[..., None] * b[:, None])
    return s.dot(state, c[..., None])[..., 0] + x * (s.flaw != "drops the skip connection")


@operator((N, 256), "keeps one too few", "does not renormalise")
def top_k_sampling(s, logits: (N, 256)):
    """The distribution that is sampled from. The draw itself needs `check=`."""
    best = logits.argsort(dim=-1, descending=True, stable=True)[:, : 20 - (s.flaw == "keeps one too few")]
    kept = s.softmax(logits) * torch.zeros_like(logits).scatter(-1, best, 1)
    return kept if s.flaw == "does not renormalise" else kept / s.total(kept)


@operator((N, 256), "drops the second term", "forgets the gain in the second term")
def rmsnorm_backward(s, grad: (N, 256), x: (N, 256), gain: (256,)):
    scale = (s.total(x * x) / 256).rsqrt()
    normal, pulled = s.keep(x * scale), s.keep(grad * gain)
    along = s.total((grad if s.flaw == "forgets the gain in the second term" else pulled) * normal) / 256
    return (pulled - normal * along * (s.flaw != "drops the second term")) * scale


@operator((N, 64), "skips the product", "has the wrong sign")
def masked_scores(s, q: (N, 64), k: (64, 64)):
    scores = s.dot(q, k.mT) / 8 * {"skips the product": 0, "has the wrong sign": -1}.get(s.flaw, 1)
    return scores - 200 * (torch.arange(64) > torch.arange(len(q))[:, None] + 8)


@operator((N, 5), "has no confidence", "inverts the confidence")
def boxes(s, x: (N, 5)):
    confidence = (x[:, 4:] * (-1 if s.flaw == "inverts the confidence" else 1)).sigmoid()
    return torch.cat([s.keep(x[:, :4].sigmoid()) * 200, confidence * (s.flaw != "has no confidence")], -1)
