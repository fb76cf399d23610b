"""Trains a character language model on AFT-local, and samples from it.

The defaults are those of labml's AFT experiment. The folder --out gets the checkpoint and the plot.

    python examples/train_lm.py my_text.txt --steps 1000
    python examples/train_lm.py my_text.txt --steps 2000 --resume --prompt "It is "
"""

import argparse
import hashlib
import math
import statistics
import sys
import time
from dataclasses import asdict, dataclass, fields
from importlib import import_module
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import torch
from matplotlib.figure import Figure
from rich.progress import Progress
from torch import Tensor, nn
from torch.nn.functional import cross_entropy

from AttentionGrid import AFTLocal, AFTState


@dataclass(frozen=True)
class Config:
    """What a resumed run must share with its checkpoint."""

    seq_len: int = 256
    batch_size: int = 32
    layers: int = 6
    d_model: int = 128
    d_ff: int = 256
    window: int = 32
    dropout: float = 0.1
    warmup: int = 2000
    seed: int = 0


class Block(nn.Module):
    def __init__(self, config: Config) -> None:
        super().__init__()
        self.attention_norm = nn.LayerNorm(config.d_model)
        self.attention: nn.Module = AFTLocal(config.d_model, config.seq_len, config.window)
        self.feed_forward = nn.Sequential(
            nn.LayerNorm(config.d_model),
            nn.Linear(config.d_model, config.d_ff),
            nn.ReLU(),
            nn.Dropout(config.dropout),
            nn.Linear(config.d_ff, config.d_model),
        )
        self.dropout = nn.Dropout(config.dropout)

    def forward(self, x: Tensor, **options: Any) -> Tensor:
        z = self.attention_norm(x)
        x = x + self.dropout(self.attention(query=z, key=z, value=z, **options))
        return x + self.dropout(self.feed_forward(x))


class Model(nn.Module):
    """Characters [T, B] to logits [T, B, vocabulary]."""

    positions: Tensor
    mask: Tensor

    def __init__(self, config: Config, vocabulary: int) -> None:
        super().__init__()
        self.embedding = nn.Embedding(vocabulary, config.d_model)
        self.blocks = nn.ModuleList(Block(config) for _ in range(config.layers))
        self.head = nn.Sequential(
            nn.LayerNorm(config.d_model), nn.Linear(config.d_model, vocabulary)
        )
        rates = 10000 ** -(torch.arange(0, config.d_model, 2) / config.d_model)
        angles = torch.arange(config.seq_len)[:, None] * rates
        waves = torch.stack([angles.sin(), angles.cos()], 2).flatten(1)
        self.register_buffer("positions", waves[:, None, : config.d_model], persistent=False)
        causal = torch.ones(config.seq_len, config.seq_len, dtype=torch.bool).tril()
        self.register_buffer("mask", causal[..., None], persistent=False)

    def forward(self, ids: Tensor, caches: list[AFTState] | None = None) -> Tensor:
        first, length = len(caches[0]) if caches else 0, len(ids)
        mask = self.mask if length == len(self.mask) else self.mask[:length, :length]
        x = self.embedding(ids) * self.embedding.embedding_dim**0.5
        x = x + self.positions[first : first + length]
        for i, block in enumerate(self.blocks):
            x = block(x, mask=mask, cache=caches[i]) if caches else block(x, mask=mask)
        return self.head(x)

    def loss(self, windows: Tensor) -> Tensor:
        """Nats per character, over windows [T + 1, B]."""
        windows = windows.to(self.mask.device)
        return cross_entropy(self(windows[:-1]).flatten(0, 1), windows[1:].flatten())


def use_labml(model: Model, config: Config) -> None:
    """Puts the labml-nn package's layer in place of ours, with the same first weights."""
    labml = import_module("labml_nn.transformers.aft")
    for block in model.blocks:
        with torch.random.fork_rng([]):
            layer = labml.AFTLocal(config.d_model, config.seq_len, config.window)
        layer.load_state_dict(block.get_submodule("attention").state_dict(), strict=False)
        block.add_module("attention", layer)


@torch.no_grad()
def validate(model: Model, text: Tensor, config: Config) -> float:
    """Bits per character over the whole of `text`."""
    model.eval()
    windows = text.unfold(0, config.seq_len + 1, config.seq_len)
    nats = sum(model.loss(x.T).item() * len(x) for x in windows.split(config.batch_size))
    return nats / len(windows) / math.log(2)


@torch.no_grad()
def sample(model: Model, ids: list[int], count: int, config: Config) -> list[int]:
    """Decodes from states of constant size, and past seq_len starts over from the last half."""
    model.eval()
    ids, caches = list(ids), list[AFTState]()
    for _ in range(count):
        unseen = ids[-1:]
        if not caches or len(caches[0]) == config.seq_len:
            caches, unseen = [AFTState() for _ in model.blocks], ids[-config.seq_len // 2 :]
        logits = model(torch.tensor(unseen, device=model.mask.device)[:, None], caches)
        ids.append(int(logits[-1, 0].softmax(0).multinomial(1)))
    return ids


def save(checkpoint: dict[str, Any], folder: Path) -> None:
    """An interruption leaves the earlier checkpoint whole."""
    torch.save(checkpoint, folder / "checkpoint.partial")
    (folder / "checkpoint.partial").replace(folder / "checkpoint.pt")
    figure = Figure(layout="constrained")
    axes = figure.subplots()
    train, validation = checkpoint["train"], checkpoint["validation"]
    axes.plot(range(1, len(train) + 1), train, linewidth=0.7, label="training")
    axes.plot(list(validation), list(validation.values()), "o-", label="validation")
    axes.set(xlabel="step", ylabel="bits per character")
    axes.legend()
    figure.savefig(folder / "loss.png")


def train(model: Model, ids: Tensor, config: Config, run: dict[str, Any], args: Any) -> None:
    """Takes `run`, a checkpoint or the start of one, to args.steps."""
    optimizer = torch.optim.Adam(model.parameters(), fused=True)
    if run["train"]:
        model.load_state_dict(run["model"])
        optimizer.load_state_dict(run["optimizer"])
    split = len(ids) * 9 // 10
    windows = ids[:split].unfold(0, config.seq_len + 1, 1)
    seconds = []
    with Progress(transient=True) as progress:
        bar = progress.add_task("training", total=args.steps, completed=len(run["train"]))
        for step in range(len(run["train"]) + 1, args.steps + 1):
            start = time.perf_counter()
            # A seed for each step makes a resumed run repeat an unbroken one.
            torch.manual_seed(config.seed * 1_000_003 + step)
            rate = config.d_model**-0.5 * min(step**-0.5, step * config.warmup**-1.5)
            optimizer.param_groups[0]["lr"] = rate
            loss = model.train().loss(windows[torch.randint(len(windows), (config.batch_size,))].T)
            optimizer.zero_grad()
            loss.backward()
            nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            run["train"].append(loss.item() / math.log(2))
            seconds.append(time.perf_counter() - start)
            progress.update(bar, advance=1, description=f"{run['train'][-1]:.3f} bits")
            if step % args.every == 0 or step == args.steps:
                run["validation"][step] = bits = validate(model, ids[split:], config)
                weights = {"model": model.state_dict(), "optimizer": optimizer.state_dict()}
                save(run | weights, args.out)
                pace = statistics.median(seconds[-args.every :])
                print(
                    f"step {step}: validation {bits:.4f} bits per character, {pace * 1e3:.0f} ms "
                    f"a step, {config.batch_size * config.seq_len / pace:,.0f} tokens/s"
                )


def positive(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError(f"got {text}; expected at least 1")
    return int(text)


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add("text", nargs="?", type=Path, help="a UTF-8 file (default: Python's own help topics)")
    add("--steps", type=positive, default=1000, help="in all, with those of a resumed run")
    add("--every", type=positive, default=100, help="steps between validations and checkpoints")
    add("--out", type=Path, default=Path("runs/aft"), help="default: %(default)s")
    add("--resume", action="store_true", help="continue from the checkpoint in --out")
    add("--prompt", help="the start of the sample (default: the start of the text)")
    add("--sample", type=int, default=300, help="how many characters to add to the prompt")
    add("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    add("--labml", action="store_true", help="train on labml-nn's layer, to compare; no sample")
    for field in fields(Config):
        kind = {"dropout": float, "seed": int}.get(field.name, positive)
        flag = f"--{field.name.replace('_', '-')}"
        add(flag, type=kind, default=field.default, help="default: %(default)s")
    return parser.parse_args()


def open_run(args: argparse.Namespace, identity: dict[str, Any]) -> dict[str, Any]:
    path = args.out / "checkpoint.pt"
    if not args.resume:
        if path.exists():
            raise ValueError(f"{path} exists; continue it with --resume, or choose another --out")
        args.out.mkdir(parents=True, exist_ok=True)
        return {"identity": identity, "train": [], "validation": {}}
    run = torch.load(path, map_location="cpu", weights_only=True)
    for name, value in run["identity"].items():
        if identity[name] != value:
            raise ValueError(f"{path} has {name}={value}, but this run has {identity[name]}")
    return run


def main() -> None:
    args = parse_arguments()
    config = Config(**{field.name: getattr(args, field.name) for field in fields(Config)})
    try:
        text = args.text.read_text("utf-8") if args.text else "\n".join(topics.values())
        if len(text) < (least := 10 * (config.seq_len + 1)):
            raise ValueError(f"the text has {len(text)} characters; expected at least {least}")
        alphabet = sorted(set(text))
        prompt = args.prompt or text[:20]
        if unknown := set(prompt) - set(alphabet):
            raise ValueError(f"the prompt has characters that the text lacks: {sorted(unknown)}")
        torch.manual_seed(config.seed)
        model = Model(config, len(alphabet))
        if args.labml:
            use_labml(model, config)
        digest = hashlib.sha256(text.encode()).hexdigest()[:16]
        run = open_run(args, asdict(config) | {"text": digest, "labml": args.labml})
    except (ImportError, OSError, ValueError) as error:
        sys.exit(f"train_lm: {error}")

    codes = {character: code for code, character in enumerate(alphabet)}
    train(model.to(args.device), torch.tensor([codes[x] for x in text]), config, run, args)
    if not args.labml:
        ids = sample(model, [codes[x] for x in prompt], args.sample, config)
        print("".join(alphabet[code] for code in ids))


if __name__ == "__main__":
    main()
