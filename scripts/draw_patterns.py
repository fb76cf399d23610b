"""Draws the pictures of docs/mechanisms.md into docs/patterns/."""

from pathlib import Path

import torch
from matplotlib import pyplot

from AttentionGrid import Pattern, patterns

N = 64
FOLDER = Path(__file__).parent.parent / "docs" / "patterns"


def pooled_runs(block: int) -> Pattern:
    """The first key of each run that a query reads as one mean."""
    i, j = torch.arange(N)[:, None], torch.arange(N)
    level = ((i // block) ^ (j // block)).clamp(min=1).log2().long()
    return patterns.from_mask(j % 2**level == 0)


def pictures() -> dict[str, Pattern]:
    position, causal = torch.arange(N), patterns.causal()
    ids, kept, routed = torch.randint(4, (N,)), torch.rand(2, N) < 0.6, torch.rand(2, N) < 0.2
    layout = (torch.rand(8, 8) < 0.2) | torch.eye(8, dtype=torch.bool)
    own_block = patterns.blocks(torch.eye(8, dtype=torch.bool), 8)
    is_mem = position % 8 == 7
    return {
        "dense": causal,
        "local": patterns.window(6, 6),
        "global": patterns.window(4, 4) | patterns.global_tokens(position % 40 == 0),
        "documents": patterns.packed(torch.tensor([0, 19, 28, N])) & causal,
        "blocks": patterns.blocks(layout, 8),
        "dilated": patterns.dilated([8, 24, N], [1, 2, 8]),
        "hash": patterns.buckets(ids, ids) & causal,
        "qk": patterns.keep(kept[0], kept[1]) & causal,
        "landmark": (own_block & patterns.padding(~is_mem) & causal)
        | (patterns.padding(is_mem) & patterns.window(N, -1)),
        "hierarchical": pooled_runs(4),
        "colt5": patterns.window(3, 3) | patterns.keep(routed[0], routed[1]),
    }


if __name__ == "__main__":
    torch.manual_seed(0)
    FOLDER.mkdir(exist_ok=True)
    for name, pattern in pictures().items():
        figure, axes = pyplot.subplots(figsize=(2.6, 2.6), layout="constrained")
        pattern.plot(N, N, ax=axes)
        figure.savefig(FOLDER / f"{name}.png", dpi=100, metadata={"Software": None})
        pyplot.close(figure)
