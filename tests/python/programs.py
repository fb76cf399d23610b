"""Every layer and function as a module with `forward(x, mask)`, for the tests about devices."""

import torch
from torch import nn

import AttentionGrid as ag
from AttentionGrid import patterns
from AttentionGrid.integrations import flash_attn
from mechanisms import HEADS, MECHANISMS, WIDTH

BATCH, LENGTH = 2, 140


class Program(nn.Module):
    """`function(x, mask, *modules)`, for x [BATCH, LENGTH, WIDTH] and a boolean mask of tokens."""

    def __init__(self, function, *modules):
        super().__init__()
        self.function, self.parts = function, nn.ModuleList(modules)

    def forward(self, x, mask):
        return self.function(x, mask, *self.parts)


def tokens(x):
    """q, k and v [B, N, H, D]."""
    return [x.roll(shift, 2).unflatten(2, (HEADS, -1)) for shift in range(3)]


def heads(x):
    return [each.transpose(1, 2) for each in tokens(x)]


def halves(x, width):
    """q, k and v [B, 1, N, width] in bfloat16."""
    return [x.roll(shift, 2).repeat(1, 1, 11)[:, None, :, :width].bfloat16() for shift in range(3)]


def runs(mask, size):
    return mask.cumsum(1) // size


def labels(values):
    return values[..., None].expand(-1, -1, HEADS)


def with_every_option(x, mask):
    return ag.attention(
        *heads(x),
        mask=mask[:, None, None],
        bias=x[0, :, 0],
        relative_bias=x[0, :HEADS, :5],
        alibi_slopes=x[0, 0, :HEADS].detach().abs(),
        sinks=x[1, 0, :HEADS],
        softcap=5.0,
        kv_lengths=mask.sum(1),
    )


def with_patterns(x, mask):
    near = patterns.window(9) | patterns.global_tokens(runs(mask, 3) == 5) | patterns.prefix(2)
    return ag.attention(*heads(x), near & patterns.documents(runs(mask, 50)))


def merged(x, mask):
    q, k, v = heads(x)
    parts = [ag.attention(q, k, y, causal=True, return_lse=True) for y in (k, v)]
    return ag.merge_attention(*zip(*parts, strict=True))[0]


def paged(x, mask):
    q, k, v = (each.detach().clone() for each in heads(x))
    table, new = torch.arange(BATCH, device=x.device)[:, None], q[:, :, :1]
    return ag.paged_attention(new, k, v, table, mask.sum(1), new_k=new, new_v=new)[0]


def flash_cache(x, mask):
    q, k, v = (each.detach().clone() for each in tokens(x))
    new, lengths = q[:, :1], mask.sum(1).int() - 1
    return flash_attn.flash_attn_with_kvcache(new, k, v, new, new, cache_seqlens=lengths)


def flash_packed(x, mask):
    offsets = torch.arange(BATCH + 1, device=x.device, dtype=torch.int32) * LENGTH
    packed = [each.flatten(0, 1) for each in tokens(x)]
    return flash_attn.flash_attn_varlen_func(*packed, offsets, offsets, LENGTH, LENGTH, causal=True)


def language_model():
    stack = ag.Decoder(dim=WIDTH, depth=1, heads=HEADS)
    model = ag.TransformerWrapper(num_tokens=LENGTH + 1, max_seq_len=LENGTH, attn_layers=stack)
    wrapper = ag.AutoregressiveWrapper(model)
    return Program(lambda x, mask, f: f(runs(mask, 1), mask=mask), wrapper)


def layer(mechanism, causal):
    module = mechanism.build(causal)
    if mechanism.rotary:
        module.use_rotary(ag.Rotary())
    if mechanism.alibi:
        module.use_alibi()
    length = 64 if mechanism.name.startswith("aft") else LENGTH
    return Program(lambda x, mask, f: f(x[:, :length], mask=mask[:, :length]), module)


FUNCTIONS = {
    "options": with_every_option,
    "patterns": with_patterns,
    "bfloat16 64": lambda x, mask: ag.attention(*halves(x, 64), causal=True),
    "bfloat16 128": lambda x, mask: ag.attention(*halves(x, 128), patterns.padding(mask)),
    "bfloat16 256": lambda x, mask: ag.attention(*halves(x, 256), patterns.window(30)),
    "weights": lambda x, mask: ag.attention_weights(*heads(x)[:2], patterns.padding(mask)),
    "intervals": lambda x, mask: ag.attention(
        *heads(x), patterns.intervals(runs(mask, 2)[:, None], runs(mask, 1)[:, None])
    ),
    "sdpa": lambda x, mask: ag.scaled_dot_product_attention(*heads(x), mask[:, None, None]),
    "merge": merged,
    "paged": paged,
    "flash cache": flash_cache,
    "flash packed": flash_packed,
    "hash sparse": lambda x, mask: ag.hash_sparse_attention(
        *tokens(x), *[labels(runs(mask, 1) % 3)] * 2
    ),
    "qk sparse": lambda x, mask: ag.qk_sparse_attention(*tokens(x), labels(mask), labels(mask)),
    "sort": lambda x, mask: ag.sort_bucketed_attention(tokens(x)[0], labels(runs(mask, 1) % 3))[0],
    "soft top-k": lambda x, mask: ag.soft_top_k(x[..., 0], 9, mask=mask),
    "aft decode": lambda x, mask: ag.aft_decode(*[x.detach()] * 3, key_mask=mask)[0],
    "loss": lambda x, mask: ag.linear_cross_entropy(x, x[0], runs(mask, 2), reduction="none"),
}

PROGRAMS = {
    **{name: lambda f=function: Program(f) for name, function in FUNCTIONS.items()},
    **{
        f"{m.name}{' causal' * causal}": lambda m=m, causal=causal: layer(m, causal)
        for m in MECHANISMS
        for causal in m.forms
    },
    "multihead": lambda: Program(
        lambda x, mask, f: f(x, x, x, key_padding_mask=~mask)[0],
        ag.MultiheadAttention(WIDTH, HEADS, batch_first=True),
    ),
    "flash mha": lambda: Program(lambda x, mask, f: f(x, mask)[0], ag.FlashMHA(WIDTH, HEADS)),
    "aft image": lambda: Program(
        lambda x, mask, f: f(x.unflatten(1, (10, -1)), mask.unflatten(1, (10, -1))),
        ag.AFTConv2d(WIDTH, HEADS, 3),
    ),
    "colt5 feed-forward": lambda: Program(
        lambda x, mask, f: f(x, mask), ag.Colt5FeedForward(WIDTH, num_heavy_tokens=9)
    ),
    "blockwise": lambda: Program(
        lambda x, mask, f: f(x, mask, runs(mask, 1)),
        ag.BlockwiseParallel(
            q_chunk_size=64,
            k_chunk_size=64,
            hidden_size=WIDTH,
            num_heads=HEADS,
            rotary_dim=4,
            intermediate_size=32,
        ),
    ),
    "language model": language_model,
}
