"""Associative recall over a long distance, for `compare_attention.py`.

A sequence starts with one token for each key, which names the key and its value. Blanks follow, and
the last tokens name keys alone. The model must give their values, which it is never shown again.
"""

import torch
from torch import Tensor, nn

KEYS, VALUES, QUERIES = 4, 8, 16
BLANK = KEYS * VALUES + KEYS
VOCABULARY = BLANK + 1


def draw(batch: int, length: int, generator: torch.Generator) -> tuple[Tensor, Tensor]:
    """Sequences [batch, length], and the answers [batch, QUERIES] to their last tokens."""
    values = torch.randint(VALUES, (batch, KEYS), generator=generator)
    order = torch.rand(batch, KEYS, generator=generator).argsort(1)
    asked = torch.randint(KEYS, (batch, QUERIES), generator=generator)
    tokens = torch.full((batch, length), BLANK)
    tokens[:, :KEYS] = order * VALUES + values.gather(1, order)
    tokens[:, -QUERIES:] = KEYS * VALUES + asked
    return tokens, values.gather(1, asked)


def accuracy(net: nn.Module, batch: int, length: int, steps: int, seed: int) -> float:
    """The share of right answers on new sequences, after `steps` steps on the answers alone."""
    generator = torch.Generator().manual_seed(seed % 2**64)
    optimizer = torch.optim.Adam(net.parameters(), lr=2e-3, fused=True)

    def logits(tokens: Tensor) -> Tensor:
        return net(tokens)[:, -QUERIES:, :VALUES]

    for _ in range(steps):
        tokens, answers = draw(batch, length, generator)
        optimizer.zero_grad()
        nn.functional.cross_entropy(logits(tokens).mT, answers).backward()
        nn.utils.clip_grad_norm_(net.parameters(), 1.0)
        optimizer.step()
    net.eval()
    tokens, answers = draw(128, length, generator)
    with torch.no_grad():
        return (logits(tokens).argmax(2) == answers).float().mean().item()
