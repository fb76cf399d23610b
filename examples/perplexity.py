"""How much the fast, inexact settings move a pretrained decoder's perplexity on a text.

python examples/perplexity.py TEXT [--tokens 8000]
"""

import argparse
import math

import torch

from AttentionGrid import swap_attention
from pretrained import add_arguments, load, read_in_pieces

SETTINGS = {
    "fp32": ("highest", None),
    'precision "high"': ("high", None),
    "int8 cache": ("highest", torch.int8),
}


@torch.inference_mode()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    add_arguments(parser, tokens=8000)
    arguments = parser.parse_args()
    model, ids = load(arguments)
    exact = None
    for name, (precision, kv_dtype) in SETTINGS.items():
        torch.set_float32_matmul_precision(precision)
        swap_attention(model, kv_dtype=kv_dtype)
        perplexity = math.exp(read_in_pieces(model, ids, arguments.piece, len(ids) - 1).loss)
        exact = exact or perplexity
        print(f"{name}: perplexity {perplexity:.4f} ({perplexity / exact - 1:+.3%})", flush=True)


if __name__ == "__main__":
    main()
