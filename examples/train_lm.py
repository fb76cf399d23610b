"""Trains a character language model on any causal mechanism, and samples from it.

The defaults are those of labml's AFT experiment. The folder --out gets the checkpoint and the plot.

    python examples/train_lm.py my_text.txt --steps 1000
    python examples/train_lm.py my_text.txt --steps 2000 --resume --prompt "It is "
    python examples/train_lm.py my_text.txt --attention landmark --positions rotary
"""

import argparse
import hashlib
import os
import statistics
import sys
import time
from dataclasses import asdict, fields
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import torch
from matplotlib.figure import Figure
from rich.progress import Progress
from torch import Tensor, nn

from arguments import device, positive, read_text
from AttentionGrid import AutoregressiveWrapper, built_with_cuda
from language_model import (
    CHOICES,
    Config,
    build_model,
    encode,
    split,
    train_step,
    use_labml,
    validate,
)


def sample(model: AutoregressiveWrapper, ids: Tensor, count: int) -> Tensor:
    """Decodes from a cache, and past seq_len starts over from the last half."""
    total = len(ids) + count
    while len(ids) < total:
        prompt = ids[-model.max_seq_len // 2 :]
        room = min(model.max_seq_len + 1 - len(prompt), total - len(ids))
        ids = torch.cat([ids, model.generate(prompt, room)])
    return ids


def save(checkpoint: dict[str, Any], folder: Path) -> None:
    """An interruption leaves the earlier checkpoint whole."""
    with (folder / "checkpoint.partial").open("wb") as file:
        torch.save(checkpoint, file)
        file.flush()
        os.fsync(file.fileno())
    (folder / "checkpoint.partial").replace(folder / "checkpoint.pt")
    figure = Figure(layout="constrained")
    axes = figure.subplots()
    train, validation = checkpoint["train"], checkpoint["validation"]
    axes.plot(range(1, len(train) + 1), train, linewidth=0.7, label="training")
    axes.plot(list(validation), list(validation.values()), "o-", label="validation")
    axes.set(xlabel="step", ylabel="bits per character")
    axes.legend()
    figure.savefig(folder / "loss.png")


def train(model: nn.Module, ids: Tensor, config: Config, run: dict[str, Any], args: Any) -> None:
    """Takes `run`, a checkpoint or the start of one, to args.steps."""
    optimizer = torch.optim.Adam(model.parameters(), fused=True)
    if run["train"]:
        model.load_state_dict(run["model"])
        optimizer.load_state_dict(run["optimizer"])
    windows, held_out = split(ids, config)
    seconds = []
    with Progress(transient=True) as progress:
        bar = progress.add_task("training", total=args.steps, completed=len(run["train"]))
        for step in range(len(run["train"]) + 1, args.steps + 1):
            start = time.perf_counter()
            run["train"].append(train_step(model, optimizer, windows, step, config))
            seconds.append(time.perf_counter() - start)
            progress.update(bar, advance=1, description=f"{run['train'][-1]:.3f} bits")
            if step % args.every == 0 or step == args.steps:
                run["validation"][step] = bits = validate(model, held_out, config)
                weights = {"model": model.state_dict(), "optimizer": optimizer.state_dict()}
                save(run | weights, args.out)
                pace = statistics.median(seconds[-args.every :])
                print(
                    f"step {step}: validation {bits:.4f} bits per character, {pace * 1e3:.0f} ms "
                    f"a step, {config.batch_size * config.seq_len / pace:,.0f} tokens/s"
                )


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add, has_gpu = parser.add_argument, built_with_cuda() and torch.cuda.is_available()
    add("text", nargs="?", type=Path, help="a UTF-8 file (default: Python's own help topics)")
    add("--steps", type=positive, default=1000, help="in all, with those of a resumed run")
    add("--every", type=positive, default=100, help="steps between validations and checkpoints")
    add("--out", type=Path, help="default: runs/ATTENTION")
    add("--resume", action="store_true", help="continue from the checkpoint in --out")
    add("--prompt", help="the start of the sample (default: the start of the text)")
    add("--sample", type=int, default=300, help="how many characters to add to the prompt")
    add("--device", type=device, default="cuda" if has_gpu else "cpu")
    add("--labml", action="store_true", help="train on labml-nn's layer, to compare; no sample")
    for field in fields(Config):
        choices = CHOICES.get(field.name)
        kind = str if choices else {"dropout": float, "seed": int}.get(field.name, positive)
        flag = f"--{field.name.replace('_', '-')}"
        add(flag, type=kind, choices=choices, default=field.default, help="default: %(default)s")
    args = parser.parse_args()
    args.out = args.out or Path("runs", args.attention)
    return args


def load_run(args: argparse.Namespace) -> dict[str, Any]:
    """The checkpoint to resume, or else a run that has not started."""
    path = args.out / "checkpoint.pt"
    if not args.resume:
        return {"identity": {}, "train": [], "validation": {}}
    if not path.exists():
        raise ValueError(f"{path} does not exist; start the run without --resume")
    try:
        run = torch.load(path, map_location="cpu", weights_only=True)
        return run | {"identity": dict(run["identity"])}
    except Exception as error:  # torch.load raises whatever its readers do.
        raise ValueError(f"{path} is damaged, or no checkpoint of this program") from error


def claim_run(args: argparse.Namespace, run: dict[str, Any], identity: dict[str, Any]) -> None:
    """Makes sure that the folder is free, or holds the checkpoint of the same run."""
    path = args.out / "checkpoint.pt"
    if not args.resume and path.exists():
        raise ValueError(f"{path} exists; continue it with --resume, or choose another --out")
    for name, value in run["identity"].items():
        if identity[name] != value:
            raise ValueError(f"{path} has {name}={value}, but this run has {identity[name]}")
    run["identity"] = identity
    args.out.mkdir(parents=True, exist_ok=True)


def digest(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:16]


def main() -> None:
    args = parse_arguments()
    config = Config(**{field.name: getattr(args, field.name) for field in fields(Config)})
    try:
        text = read_text(args.text) if args.text else "\n".join(topics.values())
        run = load_run(args)
        if run["identity"].get("text") == digest("\ufeff" + text):
            text = "\ufeff" + text  # A checkpoint of 0.1.0 has a token for a byte order mark.
        if len(text) < (least := 10 * (config.seq_len + 1)):
            raise ValueError(f"the text has {len(text)} characters; expected at least {least}")
        alphabet = sorted(set(text))
        prompt = args.prompt or text[:20]
        if unknown := set(prompt) - set(alphabet):
            raise ValueError(f"the prompt has characters that the text lacks: {sorted(unknown)}")
        model = build_model(config, len(alphabet))
        if args.labml:
            use_labml(model, config)
        claim_run(args, run, asdict(config) | {"text": digest(text), "labml": args.labml})
    except (ImportError, NotImplementedError, OSError, ValueError) as error:
        sys.exit(f"train_lm: {error}")

    ids, start = (encode(x, alphabet).to(args.device) for x in (text, prompt))
    train(model.to(args.device), ids, config, run, args)
    if not args.labml:
        print("".join(alphabet[code] for code in sample(model, start, args.sample).tolist()))


if __name__ == "__main__":
    main()
