"""Trains a small language model on one long text, of which each process holds a part.

torchrun --standalone --nproc-per-node 2 examples/long_context.py --length 16384
"""

import argparse
import os
from collections.abc import Iterator
from pydoc_data.topics import topics

import torch
import torch.distributed as dist

# Its default arguments hold the process group that exists when it is first imported. Imported any
# later, it keeps gloo's threads alive into the interpreter's shutdown, where they can abort.
import torch.distributed.nn
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from AttentionGrid import FeedForward, rotary_embedding
from AttentionGrid.distributed import positions, ring_attention, shard

WIDTH, HEADS = 128, 2


class Model(nn.Module):
    """Only attention looks across tokens, so every other layer takes a shard as it is."""

    def __init__(self) -> None:
        super().__init__()
        self.embed = nn.Embedding(256, WIDTH)
        self.qkv = nn.Sequential(nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 3 * WIDTH))
        self.out = nn.Linear(WIDTH, WIDTH)
        self.feed_forward = nn.Sequential(nn.LayerNorm(WIDTH), FeedForward(WIDTH))
        self.head = nn.Sequential(nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 256))

    def forward(self, tokens: Tensor, at: Tensor) -> Tensor:
        x = self.embed(tokens)
        q, k, v = self.qkv(x).unflatten(-1, (3, HEADS, -1)).permute(2, 0, 3, 1, 4)
        mixed = ring_attention(rotary_embedding(q, at), rotary_embedding(k, at), v, causal=True)
        x = x + self.out(mixed.transpose(1, 2).flatten(2))
        return self.head(x + self.feed_forward(x))


def train(length: int, steps: int, device: str) -> Iterator[float]:
    """The mean loss over the whole text at each step."""
    data = "".join(topics.values()).encode()
    text = torch.tensor([[data[i % len(data)] for i in range(length + 1)]], device=device)
    # Targets are shifted first, since a token's successor may lie on another rank.
    tokens, targets = shard(text[:, :-1], 1), shard(text[:, 1:], 1)
    at = positions(length, device=device)

    torch.manual_seed(0)
    model = DistributedDataParallel(Model().to(device))
    optimizer = torch.optim.AdamW(model.parameters(), 3e-3)
    for _ in range(steps):
        loss = nn.functional.cross_entropy(model(tokens, at)[0], targets[0], reduction="sum")
        # DistributedDataParallel averages the ranks' gradients, and the text needs their sum.
        (loss * dist.get_world_size() / length).backward()
        optimizer.step()
        optimizer.zero_grad()
        total = loss.detach()
        dist.all_reduce(total)
        yield total.item() / length


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--length", type=int, default=4096)
    parser.add_argument("--steps", type=int, default=10)
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    options = parser.parse_args()
    if "LOCAL_RANK" not in os.environ:
        parser.error("start it with torchrun")
    if options.device == "cuda":
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    dist.init_process_group("nccl" if options.device == "cuda" else "gloo")
    for step, loss in enumerate(train(options.length, options.steps, options.device), 1):
        if dist.get_rank() == 0:
            print(f"step {step}: loss {loss:.3f}")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
