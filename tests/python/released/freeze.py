"""Records what this version saves, in a new folder named after it. Run it for each release.

test_released.py holds every later version to each such folder, so none may ever change.
"""

import json
from functools import partial
from pathlib import Path

import torch

import AttentionGrid as ag

MODULES = """
SelfAttention(8, 2)
SelfAttention(8, 4, bias=False, num_kv_heads=2, head_dim=6, rotary=Rotary())
MultiQueryAttention(8, 2)
LocalAttention(8, 2, 3)
GlobalAttention(8, 2, 3)
HashAttention(8, 2, 6)
LongNet(8, 2, [1, 2], [4, 8])
DilatedAttention(8, 2, 2, 4)
CrossAttention(8, 2)
CrossAttention(8, 2, context_dim=5, add_bias_kv=True)
HierarchicalAttention(8, 2)
LandmarkAttention(8, 2)
SelfAttention(8, 2, sinks=True)
LatentAttention(8, 2, 4, 2)
LatentAttention(8, 2, 4, 2, q_rank=3, sinks=True)
NeighborhoodAttention2d(8, 2, 3)
GatedDeltaNet(8, 2)
GatedDeltaNet(8, 2, head_dim=3, conv_size=2, per_channel_decay=True)
Colt5Attention(8, num_heavy_tokens_q=2, num_heavy_tokens_kv=3)
Colt5Attention(8, num_heavy_tokens_q=2, num_heavy_tokens_kv=3, causal=True)
Colt5FeedForward(8, num_heavy_tokens=2)
AFTSimple(8)
AFTLocal(8, 12, 3)
AFTLocal(8, None, 3, bias=False)
AFTLocal(8, 12, 3, bias_rank=2)
AFTFull(8, 12)
AFTFull(8, 12, bias_rank=2)
AFTAttention(AFTSimple(8))
AFTConv1d(8, 2, 5)
AFTConv2d(8, 2, (3, 5))
MultiheadAttention(8, 2)
MultiheadAttention(8, 2, add_bias_kv=True, kdim=5, vdim=6)
FlashAttention()
FlashMHA(8, 2)
Rotary()
Attention(8)
Attention(8, 4, 6, kv_heads=2, num_mem_kv=3, qk_norm=True, dim_context=5, bias=True)
FeedForward(8)
FeedForward(8, 2, glu=True, bias=False)
Encoder(8, 2)
Decoder(8, 1, cross_attend=True, pre_norm=False, use_rmsnorm=True, alibi_pos_bias=True)
CrossAttender(8, 1)
TransformerWrapper(num_tokens=7, max_seq_len=5, attn_layers=Encoder(8, 1), logits_bias=True)
TransformerWrapper(num_tokens=7, max_seq_len=5, attn_layers=Decoder(8, 1), tie_embedding=True)
AutoregressiveWrapper(TransformerWrapper(num_tokens=7, max_seq_len=5, attn_layers=Decoder(8, 1)))
BlockwiseParallel(4, 4, 8, 2, 2, 12)
"""


def shapes(call):
    module = eval(call, {name: getattr(ag, name) for name in dir(ag) if name[0].isupper()})
    return {name: list(x.shape) for name, x in module.state_dict().items()}


def models():
    colt5 = {"num_heavy_tokens_q": 3, "num_heavy_tokens_kv": 4, "light_window_size": 4}
    colt5 |= {"light_heads": 1, "light_dim_head": 4, "heavy_heads": 2, "heavy_dim_head": 2}
    both = [
        partial(ag.Attention, dim_head=4, num_mem_kv=2, qk_norm=True, max_attend_past=9),
        ag.MultiQueryAttention,
        partial(ag.GlobalAttention, window_size=3),
        partial(ag.HashAttention, num_buckets=2),
        partial(ag.DilatedAttention, dilation_rate=[1, 2], segment_size=3),
        partial(ag.HierarchicalAttention, block_size=2),
        partial(ag.Colt5Attention, **colt5),
    ]
    causal = [
        *both,
        partial(ag.LandmarkAttention, block_size=4, top_k=2),
        partial(ag.AFTLocal, seq_len=16, local_window_size=3),
        partial(ag.AFTFull, seq_len=16, bias_rank=2),
        partial(ag.AFTConv1d, kernel_size=3),
        partial(ag.LatentAttention, kv_rank=3, rotary_dim=2, softcap=5.0, sinks=True),
        ag.GatedDeltaNet,
    ]
    wrap = partial(ag.TransformerWrapper, num_tokens=3, max_seq_len=16)
    decoder = ag.Decoder(4, len(causal), 2, attention=causal, ff_mult=1, ff_glu=True)
    for layer in decoder.modules():
        if isinstance(layer, ag.LandmarkAttention):
            layer.top_k = 1  # A setting that changes after construction.
    routed = partial(ag.Colt5FeedForward, num_heavy_tokens=5, heavy_mult=1)
    encoder = ag.Encoder(
        *(4, len(both), 2),
        use_rmsnorm=True,
        rotary_pos_emb=ag.Rotary(2, 100.0, True),
        attention=both,
        feed_forward=[routed] + [None] * (len(both) - 1),
    )
    return {
        "decoder": ag.AutoregressiveWrapper(wrap(attn_layers=decoder)),
        "encoder": wrap(attn_layers=encoder, pos_emb="sinusoidal", tie_embedding=True),
    }


def logits(model):
    """In float64, so that no rounding moves a token to another bucket or route."""
    ids = torch.arange(16)[None] * 7 // 5 % 3
    return getattr(model, "net", model).double().eval()(ids)


def write_lines(path, table):
    rows = ",\n".join(f"{json.dumps(key)}: {json.dumps(value)}" for key, value in table.items())
    path.write_text(f"{{\n{rows}\n}}\n")


if __name__ == "__main__":
    torch.manual_seed(0)
    folder = Path(__file__).parent / ag.__version__
    folder.mkdir()
    write_lines(folder / "shapes.json", {x: shapes(x) for x in MODULES.strip().splitlines()})
    results = {}
    for name, model in models().items():
        for parameter in model.parameters():
            torch.nn.init.normal_(parameter, std=0.7)
        ag.utils.save_model(model, folder / f"{name}.safetensors")
        results[name] = logits(model).tolist()
    write_lines(folder / "logits.json", results)
