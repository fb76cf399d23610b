"""`attentiongrid demo`: a few of the benchmark's rows beside PyTorch, in plain words."""

from importlib.util import find_spec

from . import report, runner
from .case import BF16, FP32, Case, Shape
from .compare import Settings
from .families import decode, dense, jobs, models, options, structured

# PyTorch also gets a detour through fp32 in 16 bits, and a call for each packed document.
_ALSO = frozenset({"sdpa in fp32", "pytorch"})
SETTINGS = Settings(seconds=1, also=_ALSO, without=frozenset({"onnx"}))
LINE = "{:<46}{:>9}{:>9}{:>8}{:>7}"

_CAUSAL = Case("causal", dense.trial, FP32, Shape(1, 4, 2048, 64), train=True)
_SPARSE = _CAUSAL.but(prepare=structured.trial, heads=1, length=8192)
KERNELS = {
    "Causal, 2,048 tokens, training": _CAUSAL,
    "The same with dropout": _CAUSAL.but(prepare=options.dropout),
    "Causal, 2,048 tokens, bf16 inference": _CAUSAL.but(dtype=BF16, train=False),
    "A window of 256 in 8,192 tokens, training": _SPARSE.but(mechanism="window"),
    "Packed documents, 8,192 tokens, training": _SPARSE.but(mechanism="documents"),
    "One query on a bf16 cache of 16,384 tokens": Case("decode", decode.trial, BF16, decode.USUAL),
    "8 sequences of 128 tokens, training": _CAUSAL.but(
        mechanism="dense", shape=Shape(8, 12, 128, 64)
    ),
    "16 tokens, training": _CAUSAL.but(mechanism="dense", shape=Shape(1, 2, 16, 32)),
}
MODELS = {
    "nn.TransformerEncoder, 1,024 tokens, training": jobs.row("", jobs.encoder, 1024),
    "SmolLM2-135M, the next token after 8,000": models.sized(
        Case("", models.trial, FP32), "decode", 8000, 30
    ),
}
CLOSING = """
The rows are in fp32 unless they say bf16, and the models have random weights.
PyTorch gets the window as a mask, since FlexAttention cannot train on a CPU.
The error is relative: to float64 for kernels, and to PyTorch for models.
Only attention gets faster, so a model gains more the longer its input is.
Try AttentionGrid.swap_attention(model), or `attentiongrid bench --quick`."""


def _figures(row: runner.Row) -> list[str]:
    result, peer = row.measurement, row.measurement.best_peer
    if row.status == "failed" or peer is None:
        return [f"  failed: {result.failure or result.missing}", "", "", ""]
    error = f"{result.error:.0e}" + "  wrong" * (row.status == "wrong")
    times = map(report.duration, (result.peer_seconds[peer], result.seconds))
    return [*times, f"{result.ratios[peer]:.2f}x", error]


def run(hardware: str) -> int:
    """Prints each row as it finishes. Returns 1 if one failed or was wrong."""
    print(f"AttentionGrid beside PyTorch ({hardware}). This takes about a minute.")
    rows = []
    for title, cases in {"Attention alone": KERNELS, "Whole models, swapped": MODELS}.items():
        print("\n" + LINE.format(title, "PyTorch", "Ours", "Speed", "Error"), flush=True)
        for label, case in cases.items():
            if case.prepare is models.trial and not find_spec("transformers"):
                print(f"{label}: needs the `transformers` extra")
                continue
            rows.append(runner.run(case, SETTINGS))
            print(LINE.format(label, *_figures(rows[-1])), flush=True)
    print(CLOSING)
    return int(any(row.status != "ok" or not row.measurement.ratios for row in rows))
