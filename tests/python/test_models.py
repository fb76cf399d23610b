"""Every mechanism in a whole model."""

from functools import partial

import pytest
import torch
from torch import nn
from torch.nn.functional import cross_entropy
from torch.testing import assert_close

import AttentionGrid as ag
from AttentionGrid.utils import load_model, pack_documents, pad_batch, save_model
from mechanisms import HEADS, MECHANISMS, WIDTH

TOKENS, LENGTH = 4, 12


class RunningMean(ag.AbstractAttention):
    """A user's mechanism with no keys: the mean of the values so far, or of all."""

    def __init__(self, dim, heads, causal):
        super().__init__()
        self.causal, self.value = causal, nn.Linear(dim, dim)

    def new_cache(self, capacity=None):
        return {}

    def forward(self, x, mask=None, *, cache=None):
        counts = torch.ones_like(x[..., :1]) if mask is None else mask[..., None].to(x)
        terms = torch.cat([self.value(x) * counts, counts], 2)
        sums = terms.cumsum(1) if self.causal else terms.sum(1, keepdim=True).expand_as(terms)
        if cache is not None:
            sums = sums + cache.get("sums", 0)
            cache["sums"] = sums[:, -1:]
        return sums[..., :-1] / sums[..., -1:].clamp(min=1)


COLT5 = {"num_heavy_tokens_q": 4, "num_heavy_tokens_kv": 4, "light_window_size": 6}
COLT5 |= {"light_heads": 2, "light_dim_head": 8, "heavy_heads": 2, "heavy_dim_head": 8}
FACTORIES = {
    "default": partial(ag.Attention, dim_head=8),
    "memory": partial(ag.Attention, dim_head=8, num_mem_kv=2, qk_norm=True, max_attend_past=5),
    "self": ag.SelfAttention,
    "multi-query": ag.MultiQueryAttention,
    "local": partial(ag.LocalAttention, window_size=5),
    "global": partial(ag.GlobalAttention, window_size=5),
    "cross": partial(ag.CrossAttention, add_bias_kv=True),
    "hash": partial(ag.HashAttention, num_buckets=2),
    "latent": partial(ag.LatentAttention, kv_rank=12, rotary_dim=4, q_rank=8),
    "hierarchical": partial(ag.HierarchicalAttention, block_size=2),
    "colt5": partial(ag.Colt5Attention, **COLT5),
    "dilated": partial(ag.DilatedAttention, dilation_rate=[1, 2], segment_size=4),
    "longnet": partial(ag.LongNet, dilation_rates=(1, 2), segment_lengths=(4, 8)),
    "landmark": partial(ag.LandmarkAttention, block_size=5),
    "landmark top-k": partial(ag.LandmarkAttention, block_size=4, top_k=2),
    "aft-simple": ag.AFTSimple,
    "aft-local": partial(ag.AFTLocal, seq_len=LENGTH, local_window_size=3),
    "aft-full": partial(ag.AFTFull, seq_len=LENGTH),
    "aft-conv": partial(ag.AFTConv1d, kernel_size=3),
    "delta": ag.GatedDeltaNet,
    "kda": partial(ag.GatedDeltaNet, per_channel_decay=True),
    "own": RunningMean,
}


def transformer(stack, attention=FACTORIES["default"], depth=1, **options):
    layers = stack(WIDTH, depth, HEADS, attention=attention, **options)
    return ag.TransformerWrapper(num_tokens=TOKENS + 1, max_seq_len=LENGTH, attn_layers=layers)


def precise(model, device):
    return model.to(device, torch.float64 if device.type == "cpu" else torch.float32).eval()


def assert_same(ours, expected):
    tolerance = 1e-9 if expected.dtype is torch.float64 else 2e-4
    assert_close(ours, expected, rtol=tolerance, atol=tolerance)


def random_ids(*shape, device="cpu"):
    return torch.randint(TOKENS, shape, device=device)


def hidden_cue(batch, device):
    """Rows of one token, blanked at every odd place. A token alone cannot tell what it was."""
    cues = random_ids(batch, 1, device=device).expand(-1, LENGTH)
    return cues.where(torch.arange(LENGTH, device=device) % 2 == 0, TOKENS), cues


def test_the_table_of_factories_misses_no_mechanism():
    assert {m.name for m in MECHANISMS} <= FACTORIES.keys()


@pytest.mark.parametrize(
    ("name", "stack"),
    [
        pytest.param(name, stack, id=f"{name}-{stack.__name__}")
        for name in FACTORIES
        for stack in (ag.Encoder, ag.Decoder)
        if stack is ag.Decoder or not name.startswith(("landmark", "delta", "kda"))
    ],
)
def test_learns_saves_and_decodes(name, stack, device, tmp_path):
    net = transformer(stack, FACTORIES[name]).to(device)
    model = ag.AutoregressiveWrapper(net) if net.causal else net
    optimizer = torch.optim.Adam(model.parameters(), 1e-2, fused=True)
    for _ in range(200):
        ids, cues = hidden_cue(16, device)
        loss = model(ids) if net.causal else cross_entropy(net(ids).mT, cues)
        if loss < 0.02:
            break
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
    # Without attention the loss stays near log(4) / 2 = 0.69.
    assert loss < 0.02

    twin = transformer(stack, FACTORIES[name]).to(device).eval()
    twin.load_state_dict(net.state_dict())
    assert torch.equal(twin(ids), net.eval()(ids))
    save_model(net, tmp_path / "net")
    loaded = load_model(tmp_path / "net", device, custom=[RunningMean] * (name == "own"))
    assert torch.equal(loaded(ids), net(ids))
    if not net.causal:
        return

    assert torch.equal(model.generate(ids[:, :3], LENGTH - 3, temperature=0), ids[:, 3:])
    # Random prompts of different lengths and a high temperature, until past max_seq_len.
    prompts, mask = pad_batch([random_ids(n, device=device) for n in (5, 1, 3)])
    results = []
    for use_cache in (True, False):
        options = {"use_cache": use_cache, "generator": torch.Generator(device).manual_seed(1)}
        results.append(precise(model, device).generate(prompts, 10, None, 4, mask=mask, **options))
    assert torch.equal(*results)
    cache, ids = net.new_cache(), random_ids(2, LENGTH, device=device)
    with torch.no_grad():
        pieces = [net(x, cache=cache) for x in ids.split([4, 1, 1, 3, 1, 1, 1], 1)]
        assert_same(torch.cat(pieces, 1), net(ids))


@pytest.mark.parametrize("stack", [ag.Encoder, ag.Decoder])
@pytest.mark.parametrize("pos_emb", ["learned", "sinusoidal"])
def test_padding_on_either_side_changes_nothing(stack, pos_emb, device):
    mixed = [FACTORIES[name] for name in ("memory", "aft-local", "hierarchical")]
    layers = stack(WIDTH, 3, HEADS, attention=mixed)
    net = ag.TransformerWrapper(num_tokens=9, max_seq_len=12, attn_layers=layers, pos_emb=pos_emb)
    net, rows = precise(net, device), [random_ids(n, device=device) for n in (LENGTH, 1, 7)]
    alone = torch.cat([net(row[None])[0] for row in rows])
    for side in ("left", "right"):
        ids, mask = pad_batch(rows, -1, side)
        assert_same(net(ids, mask)[mask], alone)


@pytest.mark.parametrize("pre_norm", [True, False])
def test_a_decoder_with_a_context_equals_torchs(pre_norm, device):
    options = {"activation": "gelu", "batch_first": True, "norm_first": pre_norm}
    theirs = precise(nn.TransformerDecoderLayer(WIDTH, HEADS, 2 * WIDTH, **options), device)
    sizes = {"attn_dim_head": WIDTH // HEADS, "attn_bias": True, "ff_mult": 2}
    ours = precise(ag.Decoder(WIDTH, 1, HEADS, True, pre_norm, **sizes), device)
    (block,) = ours.layers
    block.attention.layer.load_state_dict(theirs.self_attn.state_dict())
    block.cross.layer.load_state_dict(theirs.multihead_attn.state_dict())
    block.feed_forward.layer.up, block.feed_forward.layer.down = theirs.linear1, theirs.linear2
    x, context = (torch.randn(2, n, WIDTH).to(theirs.linear1.weight) for n in (6, 9))
    seen = (torch.arange(9) < torch.tensor([[9], [4]])).to(device)
    later = torch.ones(6, 6, dtype=torch.bool, device=device).triu(1)

    expected = ours.final_norm(theirs(x, context, later, memory_key_padding_mask=~seen))
    assert_same(ours(x, context, context_mask=seen), expected)
    with torch.no_grad():
        cache = ours.new_cache(6)
        steps = [ours(y, context, context_mask=seen, cache=cache) for y in x.split(1, 1)]
    assert_same(torch.cat(steps, 1), expected)


@pytest.mark.parametrize("attention", [None, ag.CrossAttention])
def test_a_cross_attender_reads_the_context_alone(attention, device):
    model = precise(ag.CrossAttender(WIDTH, 2, HEADS, attention=attention), device)
    x, context = (torch.randn(1, n, WIDTH).to(model.final_norm.weight) for n in (5, 7))
    out = model(x, context, context_mask=torch.arange(7, device=device)[None] < 4)
    assert_same(out[:, 2:3], model(x[:, 2:3], context[:, :4]))
    assert not torch.allclose(out, model(x, context))


@pytest.mark.parametrize("form", ["causal", "alibi", "both ways", "context"])
def test_attention_equals_its_formula(form, device):
    options = {"kv_heads": 2, "num_mem_kv": 3, "qk_norm": True, "causal": form == "causal"}
    past = None if form == "context" else 4
    layer = precise(ag.Attention(WIDTH, 8, HEADS, max_attend_past=past, **options), device)
    x, context = (torch.randn(2, 11, WIDTH).to(layer.mem_k) for _ in range(2))
    source = context if form == "context" else x
    visible = torch.rand(HEADS, 11, 11, device=device) < 0.7
    back = torch.arange(11, device=device)[:, None] - torch.arange(11, device=device)
    if form == "alibi":
        layer.use_alibi()
    ours = layer(x, context if form == "context" else None, attn_mask=visible)

    q = nn.functional.normalize(layer.split_heads(layer.q_proj(x)), dim=3)
    k, v = (
        torch.cat([memory.expand(2, -1, -1, -1), layer.split_heads(p(source))], 2)
        for memory, p in ((layer.mem_k, layer.k_proj), (layer.mem_v, layer.v_proj))
    )
    logits = 10 * q @ nn.functional.normalize(k, dim=3).repeat_interleave(2, 1).mT
    slopes = 4.0 ** -torch.arange(1, 5, device=device)[:, None, None] * (form == "alibi")
    visible = visible & (back <= (past or 11)) & ((back >= 0) | (form != "causal"))
    logits = logits + nn.functional.pad((-slopes * back.abs()).where(visible, -torch.inf), (3, 0))
    expected = layer.output(logits.softmax(3) @ v.repeat_interleave(2, 1), None)
    upstream, leaves = torch.randn_like(ours), list(layer.parameters())
    # The formula has no epsilon under the norm.
    assert_close(ours, expected, rtol=1e-3, atol=2e-4)
    gradients = (torch.autograd.grad(out, leaves, upstream) for out in (ours, expected))
    assert_close(*gradients, rtol=1e-3, atol=2e-3)


@pytest.mark.parametrize(
    ("name", "rotary"),
    [("default", False), ("default", True), ("local", True), ("global", True), ("hash", False)],
)
def test_packed_documents_have_the_loss_of_padded_ones(name, rotary, device):
    net = transformer(ag.Decoder, FACTORIES[name], rotary_pos_emb=rotary)
    model = precise(ag.AutoregressiveWrapper(net), device)
    rows = [random_ids(n, device=device) for n in (5, 6, 12, 1, 3)]
    alone = sum(model(row[None]) * (len(row) - 1) for row in rows) / (27 - len(rows))
    assert_same(model(**pack_documents(rows, LENGTH)._asdict()), alone)
    ids, mask, _, pattern = pack_documents(rows, LENGTH)
    assert_same(model(ids, mask, pattern=pattern), alone)
    assert_same(model(*pad_batch(rows, side="left")), alone)
    assert_same(model(pad_batch(rows, -100)[0]), alone)
    assert model(torch.full((2, 5), -100, device=device)) == 0
    logits = net(rows[2][None, :-1])[0]
    assert_same(model(rows[2][None]), cross_entropy(logits, rows[2][1:]))


def test_a_layer_that_would_ignore_a_pattern_refuses_it():
    class Own(ag.SelfAttention):
        def attend(self, q, k, v, key_mask):
            return ag.attention(q, k, v, causal=True)

    for attention in (Own, ag.HierarchicalAttention, RunningMean):
        with pytest.raises(TypeError, match="pattern"):
            transformer(ag.Decoder, attention)(random_ids(1, 3), pattern=ag.patterns.window(1))


def test_keywords_reach_the_sublayers():
    mixed = [None, partial(ag.GlobalAttention, window_size=0, num_heads=2)]
    options = {"ff_mult": 2, "ff_glu": True, "ff_dropout": 0.3, "attn_dropout": 0.2}
    model = ag.Encoder(WIDTH, 2, HEADS, use_rmsnorm=True, attention=mixed, **options).eval()
    first, second = (block.attention.layer for block in model.layers)
    assert (type(first), first.num_heads, first.dropout) == (ag.Attention, HEADS, 0.2)
    assert (type(second), second.num_heads, second.dropout) == (ag.GlobalAttention, 2, 0.2)
    mixer = model.layers[0].feed_forward.layer
    assert (mixer.gate.out_features, mixer.dropout.p) == (2 * WIDTH, 0.3)
    assert isinstance(model.final_norm, nn.RMSNorm)
    x, flags = torch.randn(1, 5, WIDTH), torch.arange(5)[None] == 0
    assert not torch.allclose(model(x, global_mask=flags), model(x))
    with pytest.raises(TypeError, match="attn_mask, which the self-attention of layer 1 does not"):
        model(x, attn_mask=torch.ones(5, 5, dtype=torch.bool))
    with pytest.raises(TypeError, match="got is_mem"):
        model(x, is_mem=flags)


def test_only_an_encoder_takes_the_routed_feed_forward():
    routed = partial(ag.Colt5FeedForward, num_heavy_tokens=3)
    model = ag.Encoder(WIDTH, 1, feed_forward=routed).double().eval()
    x = torch.randn(1, 9, WIDTH, dtype=torch.float64)
    assert_same(model(x, mask=torch.arange(9)[None] < 5)[:, :5], model(x[:, :5]))
    with pytest.raises(ValueError, match="Colt5FeedForward, in which a token depends on later"):
        ag.Decoder(WIDTH, 1, feed_forward=routed)


@pytest.mark.parametrize(
    ("stack", "options", "message"),
    [
        (ag.Decoder, {"attention": [None]}, "1 entries; expected one for each of 2 layers"),
        (ag.Decoder, {"attention": ag.SelfAttention(8, 2)}, "an instance of SelfAttention"),
        (ag.Decoder, {"attention": lambda d, h, causal: ag.SelfAttention(d, h)}, "causal=False"),
        (ag.Decoder, {"attention": lambda d, h, causal: nn.ReLU()}, "an AbstractAttention"),
        (ag.Decoder, {"attention": ag.AFTSimple, "rotary_pos_emb": True}, "cannot use a rotary"),
        (ag.Decoder, {"rotary_pos_emb": partial(ag.Rotary, 2)}, "expected True, False or a Rotary"),
        (ag.Decoder, {"attention": partial(ag.SelfAttention, rotary=ag.Rotary)}, "a Rotary"),
        (ag.Decoder, {"attention": partial(ag.SelfAttention, causal=0.1)}, "causal is 0.1"),
        (ag.Decoder, {"feed_forward": lambda dim: torch.relu}, "expected an nn.Module"),
        (ag.Decoder, {"mult": 2}, "got the keyword 'mult'"),
        (ag.Decoder, {"cross_attn_dim_head": 2}, "expected cross_attend=True"),
        (ag.Encoder, {"attention": ag.LandmarkAttention}, "its only form"),
        (ag.CrossAttender, {"attention": ag.HashAttention}, "that takes a context"),
    ],
)
def test_a_stack_refuses_what_cannot_work(stack, options, message):
    with pytest.raises((TypeError, ValueError, NotImplementedError), match=message):
        stack(WIDTH, 2, HEADS, **options)


@torch.no_grad()
def test_a_refused_step_leaves_the_cache_and_beams_can_be_chosen(device):
    mixed = [FACTORIES[name] for name in ("aft-local", "landmark", "colt5", "local")]
    net, ids = precise(transformer(ag.Decoder, mixed, 4), device), random_ids(3, 13, device=device)
    cache, beams = net.new_cache(9), torch.tensor([2, 2, 0, 1], device=device)
    net(ids[:, :6], cache=cache)
    with pytest.raises(ValueError, match="got 4 more tokens after 6"):
        net(ids[:, 6:10], cache=cache)
    with pytest.raises(ValueError, match="got 2 sequences; expected 3"):
        net(ids[:2, 6:7], cache=cache)
    with pytest.raises(ValueError, match="got 13 tokens; expected at most max_seq_len=12"):
        net(ids)
    cache.select(beams)
    assert_same(net(ids[beams, 6:9], cache=cache), net(ids[beams, :9])[:, 6:])
    cache.clear()
    assert_same(net(ids[:, :4], cache=cache), net(ids[:, :4]))


def test_indices_past_a_table_are_named():
    net, ids = transformer(ag.Encoder), torch.tensor([[1, 7]])
    with pytest.raises(IndexError, match="ids has values from 1 to 7; expected 0 to 4"):
        net(ids)
    with pytest.raises(IndexError, match="positions has values from 2 to 14; expected 0 to 11"):
        net(ids % 5, positions=2 * ids)


def test_compiles_to_one_graph_and_trains_under_autocast(device):
    mixed = [FACTORIES[name] for name in ("memory", "aft-local")]
    model = ag.AutoregressiveWrapper(transformer(ag.Decoder, mixed, 2)).to(device)
    ids, mask = pad_batch([random_ids(n, device=device) for n in (9, 4)])
    torch.compiler.reset()
    compiled = torch.compile(model, fullgraph=True, backend="eager")
    assert_same(compiled(ids, mask), expected := model(ids, mask))
    with torch.autocast(device.type, torch.bfloat16):
        loss = model(ids, mask)
        assert model.generate(ids, 2, mask=mask).shape == (2, 2)
    loss.backward()
    assert abs(loss - expected) < 0.05
    assert all(x.grad.isfinite().all() and x.grad.any() for x in model.parameters())
