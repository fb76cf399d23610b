"""Every public function with valid arguments of any size, for the tests that all must pass.

The sizes are B, H, G (KV heads), N (queries), M (keys), D and E (the width of v).
"""

from collections.abc import Callable
from dataclasses import dataclass

import pytest
import torch

import AttentionGrid as ag
from AttentionGrid import patterns

SIZES = {"B": 2, "H": 4, "G": 2, "N": 7, "M": 12, "D": 8, "E": 6}


@dataclass(frozen=True)
class Drawn:
    axes: str  # Each is an expression in the sizes.
    values: Callable  # (shape, sizes) -> a tensor

    def draw(self, sizes):
        return self.values([eval(axis, dict(sizes)) for axis in self.axes.split()], sizes)


def reals(axes):
    return Drawn(axes, lambda shape, _: torch.randn(shape))


def between(axes, low, high):
    return Drawn(axes, lambda shape, _: torch.empty(shape).uniform_(low, high))


def flags(axes, share=0.75):
    return Drawn(axes, lambda shape, _: torch.rand(shape) < share)


def integers(axes, high, low="0"):
    """Within [low, high]."""

    def values(shape, sizes):
        least, most = (eval(bound, dict(sizes)) for bound in (low, high))
        return torch.randint(least, max(least, most) + 1, shape)

    return Drawn(axes, values)


def offsets(axes, high):
    return Drawn(axes, lambda shape, sizes: integers(axes, high).draw(sizes).sort().values)


def distinct(axes):
    return Drawn(axes, lambda shape, _: torch.randperm(torch.Size(shape).numel()).view(shape))


@dataclass(frozen=True)
class Op:
    name: str
    function: Callable
    arguments: dict
    constant: tuple[str, ...] = ()  # Floating-point tensors that get no gradient.
    written: tuple[str, ...] = ()
    trains: bool = True
    autocasts: bool = True
    maps: bool = True  # Under vmap.
    compiles: bool = True  # To one graph.

    def draw(self, device="cpu", dtype=torch.float32, **sizes):
        def value(x):
            if not isinstance(x, Drawn):
                return x
            x = x.draw(SIZES | sizes)
            return x.to(device, dtype if x.is_floating_point() else x.dtype)

        return {name: value(x) for name, x in self.arguments.items()}

    @property
    def tensors(self):
        return [name for name, x in self.arguments.items() if isinstance(x, Drawn)]

    def learned(self, arguments):
        return [
            name
            for name, x in arguments.items()
            if self.trains
            and name not in (*self.constant, "positions")  # Those may be floats too.
            and torch.is_tensor(x)
            and x.is_floating_point()
        ]

    def __call__(self, **arguments):
        results = self.function(**arguments)
        return list(results) if isinstance(results, tuple) else [results]

    def train(self, arguments, learned=None, change_upstream=lambda x: x):
        """The results, then the gradients under a random upstream one."""
        names = self.learned(arguments) if learned is None else learned
        leaves = {name: arguments[name].detach().requires_grad_() for name in names}
        results = self(**arguments | leaves)
        live = [x for x in results if x.requires_grad]
        if not live:
            return results
        generator = torch.Generator().manual_seed(0)
        upstream = [change_upstream(torch.randn(x.shape, generator=generator).to(x)) for x in live]
        gradients = torch.autograd.grad(live, [*leaves.values()], upstream, materialize_grads=True)
        return [x.detach() for x in results] + list(gradients)


QK = {"q": reals("B H N D"), "k": reals("B G M D")}
QKV = QK | {"v": reals("B G M E")}
LOGITS = {
    "pattern": None,
    "causal": True,
    "scale": 0.5,
    "softcap": 3.0,
    "mask": flags("B 1 N M"),
    "bias": reals("B H N M"),
    "relative_bias": reals("H 5"),
    "alibi_slopes": reals("H"),
    "sinks": reals("H"),
    "kv_lengths": integers("B", "M", "M//2"),
}
SELF = {"q": reals("B H M D"), "k": reals("B G M D"), "v": reals("B G M E")}
CHANNELS = {name: reals("B M H*D") for name in "qkv"} | {"key_mask": flags("B M")}
RECURRENT = {"q": reals("B G M D"), "k": reals("B G M D"), "v": reals("B H M E")}
RECURRENT |= {"return_state": True}
TOKENS = {"q": reals("B N H D"), "k": reals("B M G D"), "v": reals("B M G E")}
TOKENS |= {"sm_scale": 0.5, "causal": True, "allow_self": False}
POSITIONS = {"q_idx": integers("B N H", "M", "-1"), "k_idx": integers("B M G", "M", "-1")}
Q_IDS, K_IDS = integers("B N H", "1"), integers("B M G", "1")


def under(rule, **arguments):
    """`attention` with one of `patterns`, and the arguments of that rule."""

    def function(q, k, v, **arguments):
        return ag.attention(q, k, v, getattr(patterns, rule)(**arguments))

    return Op(f"patterns.{rule}", function, QKV | arguments)


def merge_two(outputs, lses, more_outputs, more_lses):
    return ag.merge_attention([outputs, more_outputs], [lses, more_lses])


def rotate_by_tables(x, positions, cos, sin):
    return ag.rotary_embedding(x, positions, tables=(cos, sin))


def through_int8(k, v):
    return tuple(x.to(k.dtype) for x in ag.dequantize_kv(*ag.quantize_kv(k, v)))


YARN = ag.RotaryScaling("yarn", 4, 256)


def rotate_scaled(x, positions):
    return ag.rotary_embedding(x, positions, scaling=YARN)


def hash_alike(x, num_buckets):
    return ag.lsh_buckets(x, num_buckets, torch.Generator().manual_seed(0))


OPS = [
    Op(
        "attention",
        ag.attention,
        QKV | LOGITS | {"dropout": 0.0, "return_lse": True},
        ("alibi_slopes",),
    ),
    Op("attention of q, k and v", ag.attention, {name: reals("B H M D") for name in "qkv"}),
    Op("attention_weights", ag.attention_weights, QK | LOGITS, ("alibi_slopes",)),
    Op(
        "scaled_dot_product_attention",
        ag.scaled_dot_product_attention,
        dict(zip(("query", "key", "value"), QKV.values(), strict=True))
        | {"attn_mask": reals("B 1 N M"), "dropout_p": 0.0, "is_causal": True}
        | {"scale": 0.5, "enable_gqa": True},
    ),
    Op(
        "paged_attention",
        ag.paged_attention,
        {"q": reals("B H N D"), "k_pages": reals("B*2 G M D"), "v_pages": reals("B*2 G M E")}
        | {"page_table": distinct("B 2"), "kv_lengths": integers("B", "2*M", "M+M//2")}
        | {"new_k": reals("B G M//4 D"), "new_v": reals("B G M//4 E")}
        | {"new_lengths": integers("B", "M//4", "M//8")}
        | {name: LOGITS[name] for name in ("pattern", "causal", "scale", "softcap", "sinks")},
        written=("k_pages", "v_pages"),
        trains=False,
        autocasts=False,
        maps=False,
    ),
    *(
        Op(
            name,
            function,
            {"k": reals("B G M D//8*8"), "v": reals("B G M E//6*16")},
            trains=False,
            autocasts=False,
        )
        for name, function in (("quantize_kv", ag.quantize_kv), ("dequantize_kv", through_int8))
    ),
    Op(
        "merge_attention",
        merge_two,
        {f"{part}outputs": reals("B H N E") for part in ("", "more_")}
        | {f"{part}lses": reals("B H N") for part in ("", "more_")},
        autocasts=False,
    ),
    *(
        Op(
            f"hierarchical_attention {'causal' * causal}",
            ag.hierarchical_attention,
            (QKV | {"q": reals("B H min(N,M) D")} if causal else SELF)
            | {"block_size": 2, "causal": causal, "key_mask": flags("B M"), "scale": 0.5},
        )
        for causal in (False, True)
    ),
    *(
        Op(
            f"fused_landmark_attention {top_k=}",
            ag.fused_landmark_attention,
            QKV
            | {"is_mem": None if top_k else flags("B M", 0.3), "block_size": 3}
            | ({} if top_k else {"sm_scale": 0.5})  # A scale near 0 would make the choice a tie.
            | {"key_mask": flags("B M"), "top_k": top_k},
        )
        for top_k in (None, 1)
    ),
    Op("aft simple", ag.aft, CHANNELS | {"causal": False}),
    Op("aft local", ag.aft, CHANNELS | {"band": reals("M 5"), "causal": True}),
    Op("aft full", ag.aft, CHANNELS | {"bias": reals("B M M"), "causal": False}),
    Op(
        "aft_conv",
        ag.aft_conv,
        CHANNELS | {"k": reals("B M max(H,1)"), "kernel": reals("max(H,1) 3"), "causal": True},
    ),
    Op(
        "aft_conv of images",
        ag.aft_conv,
        {"q": reals("B N 3 2*D"), "k": reals("B N 3 2"), "v": reals("B N 3 2*D")}
        | {"kernel": reals("2 3 3"), "key_mask": flags("B N 3")},
    ),
    Op("aft_decode", ag.aft_decode, CHANNELS | {"state": None, "band": reals("M 5")}, trains=False),
    Op(
        "linear_attention",
        ag.linear_attention,
        RECURRENT
        | {"decay": between("B H M", -1, 0), "beta": between("B H M", 0, 1), "scale": 0.5}
        | {"normalize_qk": True, "state": reals("B H D E"), "key_mask": flags("B M")},
    ),
    Op(
        "linear_attention packed",
        ag.linear_attention,
        RECURRENT | {"decay": between("B H M D", -1, 0), "offsets": offsets("4", "M")},
    ),
    Op(
        "causal_conv1d",
        ag.causal_conv1d,
        {"x": reals("B M D"), "weight": reals("D 3"), "bias": reals("D"), "activation": "silu"}
        | {"state": reals("B 2 D"), "return_state": True, "key_mask": flags("B M")},
        autocasts=False,
    ),
    Op(
        "rotary_embedding",
        ag.rotary_embedding,
        {"x": reals("B H N D"), "positions": integers("B N", "999"), "rotary_dim": None}
        | {"base": 100.0, "interleaved": True},
        autocasts=False,
    ),
    Op(
        "rotary_embedding from an offset",
        ag.rotary_embedding,
        {"x": reals("B H N D"), "positions": 3},
        autocasts=False,
    ),
    Op(
        "rotary_embedding scaled",
        rotate_scaled,
        {"x": reals("B H N D"), "positions": integers("B N", "999")},
        autocasts=False,
    ),
    Op(
        "rotary_embedding by tables",
        rotate_by_tables,
        {"x": reals("B H N D"), "positions": integers("B N", "M")}
        | {"cos": reals("M+1 D//2"), "sin": reals("M+1 D//2")},
        ("cos", "sin"),
        autocasts=False,
    ),
    *(
        Op(
            f"linear_cross_entropy {reduction}",
            ag.linear_cross_entropy,
            {"hidden": reals("B N D"), "weight": reals("M+1 D"), "bias": reals("M+1")}
            | {"targets": integers("B N", "M", "-1"), "ignore_index": -1, "reduction": reduction},
        )
        for reduction in ("mean", "none")
    ),
    Op(
        "soft_top_k",
        ag.soft_top_k,
        {"scores": reals("B H M"), "k": 2.0, "epsilon": 0.5, "mask": flags("B 1 M")},
        autocasts=False,
    ),
    Op(
        "top_keys",
        ag.top_keys,
        {"q": reals("B H N D"), "k": reals("B M D"), "weights": reals("B H N"), "top_k": 3}
        | {"causal": True, "scale": 0.5, "key_mask": flags("B M")},
        trains=False,
    ),
    Op(
        "hash_sparse_attention",
        ag.hash_sparse_attention,
        TOKENS | {"q_bucket_idx": Q_IDS, "k_bucket_idx": K_IDS},
    ),
    Op("qk_sparse_attention", ag.qk_sparse_attention, TOKENS | {"q_keep": Q_IDS, "k_keep": K_IDS}),
    Op(
        "dynamic_sparse_attention",
        ag.dynamic_sparse_attention,
        TOKENS | {"q_idx": Q_IDS, "k_idx": K_IDS, "sparsity_mode": "qk"},
    ),
    Op("qk_sparse_attention_kernel", ag.qk_sparse_attention_kernel, TOKENS | POSITIONS),
    Op(
        "hash_sparse_attention_kernel",
        ag.hash_sparse_attention_kernel,
        TOKENS | POSITIONS | {"q_hash": Q_IDS, "k_hash": K_IDS, "causal": False},
    ),
    Op(
        "compact",
        ag.compact,
        {"x": reals("B M H D"), "keep_tensor": flags("B M H")}
        | {"index": integers("B N H", "M-1", "-1")},
        autocasts=False,
    ),
    Op(
        "pad_index",
        ag.pad_index,
        {"index": integers("B N H", "M"), "indices_per_head": integers("B H", "N"), "pad_idx": -1},
        autocasts=False,
    ),
    Op(
        "sort_bucketed_attention",
        ag.sort_bucketed_attention,
        {"qkv": reals("B N H D"), "qkv_bucket_idx": Q_IDS},
        autocasts=False,
    ),
    Op(
        "lsh_buckets",
        hash_alike,
        {"x": reals("B N H D"), "num_buckets": 5},
        trains=False,
        autocasts=False,
        maps=False,
        compiles=False,
    ),
    under("window", left=3, right=1),
    under("prefix", length=integers("B", "M")),
    under("padding", key_mask=flags("B M")),
    under("documents", ids=integers("B M", "2")),
    under("packed", offsets=offsets("B 4", "M")),
    under("ragged", q_offsets=offsets("B 3", "N"), k_offsets=offsets("B 3", "M"), left=4, right=1),
    under("intervals", begin=integers("B H N", "M//2", "-2"), end=integers("B H N", "M+2")),
    under("global_tokens", is_global=flags("B M", 0.3)),
    under("buckets", q_ids=integers("B H N", "1"), k_ids=integers("B H M", "1")),
    under("keep", q_keep=flags("B H N"), k_keep=flags("B H M")),
    under("dilated", segment_size=[4, 8], rate=2, origins=integers("B", "3")),
    under("blocks", layout=flags("B H M//4+1 M//4+1"), block_size=4),
    under("selected", indices=integers("B H N 2", "(M+1)//2-1", "-1"), block_size=2),
    under("from_mask", mask=flags("B H N M")),
]


def each_op(condition=lambda op: True):
    return pytest.mark.parametrize("op", [*filter(condition, OPS)], ids=lambda op: op.name.strip())
