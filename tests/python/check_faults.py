"""Families for `attentiongrid check` that fail in each way. Its processes import them by name."""

import itertools
import os
import signal
import time

import torch

from AttentionGrid import current_isa
from AttentionGrid.check.case import Case


def sine(draw, function, name="faulty"):
    return Case(name, function, lambda x: x.sin(), {"x": draw.normal(50)})


def faulty(draw, function):
    """In bf16 only, between two right cases."""
    yield sine(draw, lambda x: x.sin(), "right")
    if draw.dtype == torch.bfloat16:
        yield sine(draw, function)
        yield sine(draw, lambda x: x.sin(), "right")


def wrong_result(draw):
    return faulty(draw, lambda x: x.sin() + 0.1)


def wrong_gradient(draw):
    return faulty(draw, lambda x: x.sin() + (x - x.detach()))


def wrong_inference(draw):
    return faulty(draw, lambda x: x.sin() if x.requires_grad else x)


def unwritten(draw):
    def function(x):
        poisoned = torch.are_deterministic_algorithms_enabled()
        return x.sin() + (0 * torch.empty(50) if poisoned else 0)

    return faulty(draw, function)


def unrepeatable(draw):
    calls = itertools.count()
    return faulty(draw, lambda x: x.sin().float() + 1e-6 * next(calls))


def single_precision(draw):
    yield sine(draw, lambda x: x.float().sin().to(x.dtype))


def raises(draw):
    return faulty(draw, lambda x: 1 / 0)


def crashes(draw):
    return faulty(draw, lambda x: os.kill(os.getpid(), signal.SIGKILL))


def hangs(draw):
    return faulty(draw, lambda x: time.sleep(600))


def only_on_baseline(draw):
    yield sine(draw, lambda x: x.sin() + (current_isa() == "baseline"))
