"""Random arguments for `attention`, and their check against the reference."""

from dataclasses import dataclass

import torch

import AttentionGrid
from AttentionGrid import patterns, reference

DIFFERENTIABLE = ("bias", "relative_bias", "sinks")
OPTIONS = (
    *("causal", "window", "padding", "mask", "kv_lengths", "scale", "softcap", "alibi_slopes"),
    *(*DIFFERENTIABLE, "dropout", "return_lse"),
)
RATE = 0.25


@dataclass
class Shape:
    batch: int = 2
    heads: int = 4
    kv_heads: int = 2
    nq: int = 70
    nk: int = 101
    width: int = 24
    value_width: int | None = None

    def draw(self, device, dtype=torch.float32):
        value_width = self.width if self.value_width is None else self.value_width
        return (
            torch.randn(self.batch, self.heads, self.nq, self.width).to(device, dtype),
            torch.randn(self.batch, self.kv_heads, self.nk, self.width).to(device, dtype),
            torch.randn(self.batch, self.kv_heads, self.nk, value_width).to(device, dtype),
        )


def draw_options(names, shape, device, dtype=torch.float32):
    """Our keywords and the reference's, with each of the named options set."""
    batch, heads, nq, nk = shape.batch, shape.heads, shape.nq, shape.nk
    values = {
        "causal": True,
        "mask": torch.rand(batch, 1, nq, nk) < 0.7,
        "kv_lengths": torch.randint(nk // 2, nk + 1, (batch,)),
        "scale": 0.3,
        "softcap": 1.5,
        "alibi_slopes": torch.rand(heads) / 8,
        "bias": torch.randn(heads, nq, nk).to(dtype),
        "relative_bias": torch.randn(heads, 11),
        "sinks": torch.randn(heads) + 2,
        "dropout": RATE,
        "return_lse": True,
    }
    ours = {name: x.to(device) if torch.is_tensor(x) else x for name, x in values.items()}
    ours = {name: x for name, x in ours.items() if name in names}
    theirs = {name: x for name, x in ours.items() if name != "dropout"}

    def intersect(pattern, visible):
        ours["pattern"] = ours["pattern"] & pattern if "pattern" in ours else pattern
        theirs["mask"] = visible.to(device) & theirs.get("mask", True)

    if "window" in names:
        lengths = values["kv_lengths"].view(-1, 1, 1, 1) if "kv_lengths" in names else nk
        ahead = torch.arange(nk) - (torch.arange(nq)[:, None] + lengths - nq)
        intersect(patterns.window(20, 3), (ahead >= -20) & (ahead <= 3))
    if "padding" in names:
        key_mask = torch.rand(batch, nk) < 0.7
        intersect(patterns.padding(key_mask.to(device)), key_mask[:, None, None])
    return ours, theirs


def seeded_attention(*args, **options):
    """Every call draws the same dropout seed."""
    torch.manual_seed(1)
    return AttentionGrid.attention(*args, **options)


def dropout_gains(shape, device, rate=RATE):
    """What `seeded_attention` multiplies each probability by, read off with V as the identity."""
    q = torch.zeros(shape.batch, shape.heads, shape.nq, 8, device=device)
    k = torch.zeros(shape.batch, 1, shape.nk, 8, device=device)
    identity = torch.eye(shape.nk, device=device).expand(shape.batch, 1, -1, -1)
    kept = [seeded_attention(q, k, v, dropout=rate) != 0 for v in identity.split(128, dim=-1)]
    return torch.cat(kept, dim=-1).double() / (1 - rate)


def check(q, k, v, ours, theirs=None):
    """Compares results and gradients, under our keywords and the reference's."""
    theirs = ours if theirs is None else theirs
    learned = {name: ours[name] for name in DIFFERENTIABLE if name in ours}
    reference.assert_matches(
        lambda **inputs: seeded_attention(**(ours | inputs)),
        lambda **inputs: reference.attention(**(theirs | inputs)),
        **{"q": q, "k": k, "v": v, **learned},
    )


def check_options(names, shape, device, dtype=torch.float32):
    q, k, v = shape.draw(device, dtype)
    ours, theirs = draw_options(names, shape, device, dtype)
    if "dropout" in names:
        theirs["gains"] = dropout_gains(shape, device)
    check(q, k, v, ours, theirs)
