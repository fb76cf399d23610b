"""The forward pass with 16-bit products, beside the peers and our own fp32 kernel."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from itertools import product
from random import Random
from typing import Any

import AttentionGrid as ag

from .. import softmax
from ..case import BF16, FP16, FP32, Case, Shape
from ..compare import Peer, Trial
from ..peers import onnx_runtime, sdpa
from ..workload import Workload
from . import Family


def trial(case: Case, causal: bool, **options: Any) -> Trial:
    work = Workload.random(case, visible=softmax.causal if causal else None)
    wide = replace(work, case=replace(case, dtype=FP32), inputs=[x.float() for x in work.inputs])
    peers = [
        *sdpa.automatic(work, is_causal=causal),
        onnx_runtime.multi_head_attention(wide, causal),
        Peer("our fp32", partial(wide.step, partial(ag.attention, causal=causal))),
    ]
    return softmax.trial(work, partial(ag.attention, causal=causal, **options), peers)


def rows(device: str, rng: Random) -> Iterator[Case]:
    if device != "cpu":
        return
    for dtype, causal in product((FP32, FP16, BF16), (False, True)):
        options = {"causal": causal, **({"precision": "high"} if dtype is FP32 else {})}
        drawn = Shape(1, rng.randint(2, 6), rng.randint(1024, 2560), rng.choice((80, 96, 128)))
        for shape in (Shape(1, 4, 2048, 64), drawn):
            yield Case("narrow", trial, dtype, shape, options=options)


FAMILIES = [Family("narrow", rows)]
