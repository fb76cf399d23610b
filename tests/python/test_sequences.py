"""Padding, packing and caching change nothing: each sequence gives what it gives alone."""

import random
import sys
from contextlib import contextmanager
from functools import partial
from pathlib import Path

import pytest
import torch
from torch.nn.utils.rnn import pad_sequence

import AttentionGrid as ag
from AttentionGrid import patterns
from AttentionGrid.utils import pack_documents, pad_batch
from mechanisms import HEADS, WIDTH
from test_models import FACTORIES, assert_same, precise

LONGEST = 40
TOKENS = 500  # A run of one token has routing scores that differ by rounding alone.
PACKAGE = str(Path(ag.__file__).parent)


class WindowWithPrefix(ag.SelfAttention):
    """A user's pattern, which counts from the first token."""

    def pattern(self, key_mask):
        start = 0 if key_mask is None else (key_mask.cumsum(1) == 0).sum(1)
        return patterns.window(3) | patterns.prefix(start + 2)


class Total(ag.Cache):
    def clear(self):
        super().clear()
        self.sums = 0


class RecurrentMean(ag.AbstractAttention):
    """A user's mechanism with a state of its own, and no word of packing."""

    def __init__(self, dim, heads, causal):
        super().__init__()
        self.causal = causal

    def new_cache(self, capacity=None):
        return Total()

    def forward(self, x, mask=None, *, cache=None):
        counts = torch.ones_like(x[..., :1]) if mask is None else mask[..., None].to(x)
        terms = torch.cat([x * counts, counts], 2)
        total = terms.sum(1, keepdim=True)
        sums = terms.cumsum(1) if self.causal else total.expand_as(terms)
        if cache is not None:
            sums, cache.sums = sums + cache.sums, total + cache.sums
            cache.advance(*x.shape[:2], mask, x.device)
        return sums[..., :-1] / sums[..., -1:].clamp(min=1)


MIXERS = FACTORIES | {
    "aft-local": partial(ag.AFTLocal, seq_len=LONGEST, local_window_size=3),
    "aft-full": partial(ag.AFTFull, seq_len=LONGEST),
    "capped": partial(ag.LocalAttention, window_size=4, softcap=0.5, sinks=True),
    "own": RecurrentMean,
    "own pattern": WindowWithPrefix,
}


def random_ids(*shape, device):
    return torch.randint(TOKENS, shape, device=device)


def network(name, device, stack=ag.Decoder, positions="learned", **options):
    """Two layers, with no parameter left at a value that hides a term."""
    options |= {"rotary_pos_emb": positions == "rotary", "alibi_pos_bias": positions == "alibi"}
    layers = stack(WIDTH, 2, HEADS, attention=MIXERS[name], ff_mult=1, **options)
    net = ag.TransformerWrapper(num_tokens=TOKENS, max_seq_len=LONGEST, attn_layers=layers)
    with torch.no_grad():
        for parameter in net.parameters():
            parameter += 0.2 * torch.randn_like(parameter)
    return precise(net, device)


def forms():
    for name in MIXERS:
        for positions in ("learned", "rotary", "alibi"):
            try:
                net = network(name, torch.device("cpu"), positions=positions)
            except NotImplementedError:
                continue
            yield name, positions, False
            if net.attn_layers.layers[0].attention.layer.takes_pages and positions != "learned":
                yield name, positions, True


def interrupt(*_):
    raise KeyboardInterrupt


@contextmanager
def interrupted(lines):
    """Ctrl-C before a line of the package, after so many others. Gives the count of those run."""
    seen = [0]

    def trace(frame, event, _):
        if not frame.f_code.co_filename.startswith(PACKAGE) or "/ops/" in frame.f_code.co_filename:
            return None
        # A trace function also sees the end of a `with`, where Python delivers no signal.
        ends_block = event == "line" and frame.f_lineno < last.get(frame, 0)
        last[frame] = frame.f_lineno
        if event == "line" and not ends_block:
            seen[0] += 1
            if seen[0] > lines:
                raise KeyboardInterrupt
        return trace

    previous, last = sys.gettrace(), {}
    sys.settrace(trace)
    try:
        yield seen
    finally:
        sys.settrace(previous)


class Batch:
    """A model's cache beside the tokens that each of its sequences has had."""

    def __init__(self, net, paged, rng, device):
        self.net, self.paged, self.rng, self.device = net, paged, rng, device
        self.cache = net.new_paged_cache(page_size=4) if paged else net.new_cache()
        self.histories = [random_ids(0, device=device)] * 3
        self.lines = 300  # About as many as a step runs.

    def piece(self):
        """Ids with padding on either side, between the tokens or nowhere; and their mask."""
        rng, rooms = self.rng, [LONGEST - len(x) for x in self.histories]
        count = rng.choice([1, 1, 1, 2, 4, 7])
        ids = random_ids(len(rooms), count, device=self.device)
        if count <= min(rooms) and rng.random() < 0.5:
            return ids, None
        rows = []
        for room in rooms:
            size = rng.randint(0, min(count, room))
            begin = rng.randint(0, count - size)
            rows.append([begin <= i < begin + size for i in range(count)])
            if rng.random() < 0.25:
                rng.shuffle(rows[-1])
        return ids, torch.tensor(rows, device=self.device)

    def record(self, ids, mask, logits=None):
        for b, row in enumerate(ids):
            flags = torch.ones_like(row, dtype=torch.bool) if mask is None else mask[b]
            self.histories[b] = torch.cat([self.histories[b], row[flags]])
            if logits is not None and flags.any():
                alone = self.net(self.histories[b][None])[0]
                assert_same(logits[b, flags], alone[-int(flags.sum()) :])

    def step(self):
        ids, mask = self.piece()
        with self.rng.choice([torch.no_grad, torch.inference_mode])():
            logits = self.net(ids, mask, cache=self.cache)
        self.record(ids, mask, logits)

    def interrupted_step(self):
        (ids, mask), before = self.piece(), len(self.cache)
        try:
            with interrupted(self.rng.randrange(self.lines)) as seen:
                self.net(ids, mask, cache=self.cache)
            self.lines = seen[0]
        except KeyboardInterrupt:
            self.lines += 40
        if len(self.cache) != before:
            self.record(ids, mask)

    def refused_step(self):
        ids = random_ids(len(self.histories) + 1, 2, device=self.device)
        with pytest.raises(ValueError, match="sequences; expected"):
            self.net(ids, cache=self.cache)

    def select(self):
        chosen = self.rng.choices(range(len(self.histories)), k=self.rng.randint(1, 4))
        indices = torch.tensor(chosen, device=self.device)
        with self.rng.choice([torch.no_grad, torch.inference_mode])():
            self.cache.select(indices)
        self.histories = [self.histories[b] for b in chosen]

    def join_or_clear(self):
        if self.paged:
            self.cache.add()
            self.histories.append(self.histories[0][:0])
        elif self.rng.random() < 0.3:
            self.cache.clear()
            self.histories = [x[:0] for x in self.histories]
            self.step()

    def whole_pass(self):
        """The same tokens with no cache: packed, and with padding anywhere."""
        alone = torch.cat([self.net(x[None])[0] for x in self.histories])
        longest = max(map(len, self.histories))
        packed = pack_documents(self.histories, self.rng.choice([None, longest + 3]))
        assert_same(self.net(**packed._asdict())[packed.mask], alone)
        mask = pad_batch(self.histories)[1]
        mask = torch.cat([mask, mask[:, :2] & False], 1)
        mask = mask[:, torch.randperm(mask.shape[1])]
        ids = ag.utils.pad(torch.cat(self.histories), mask)
        assert_same(self.net(ids, mask)[mask], alone)


@pytest.mark.parametrize(("name", "positions", "paged"), [*forms()])
@torch.no_grad()
def test_any_history_of_a_cache_gives_each_sequence_alone(name, positions, paged, device):
    rng = random.Random(f"{name} {positions} {paged}")
    batch = Batch(network(name, device, positions=positions), paged, rng, device)
    moves = [batch.step] * 12 + [batch.interrupted_step] * 5 + [batch.select] * 2
    moves += [batch.refused_step, batch.join_or_clear, batch.whole_pass]
    for move in [batch.step, *rng.sample(moves, len(moves)), batch.step, batch.whole_pass]:
        move()
        assert batch.cache.lengths.tolist() == [len(x) for x in batch.histories]


@pytest.mark.parametrize(
    ("name", "stack", "positions"),
    [
        (name, stack, positions)
        for name, positions, paged in forms()
        for stack in (ag.Encoder, ag.Decoder)
        if not paged
        and (positions == "rotary" or name.startswith("aft") or name == "own")
        and (stack is ag.Decoder or not name.startswith("landmark"))
    ],
)
def test_packed_documents_train_as_they_do_alone(name, stack, positions, device):
    net = network(name, device, stack, positions)
    documents = [random_ids(n, device=device) for n in (7, 13, 9)]
    ours = net(**pack_documents(documents)._asdict())[0]
    alone = torch.cat([net(x[None])[0] for x in documents])
    assert_same(ours, alone)
    upstream, leaves = torch.randn_like(ours), list(net.parameters())
    gradients = (
        torch.autograd.grad(x, leaves, upstream, materialize_grads=True) for x in (ours, alone)
    )
    for got, expected in zip(*gradients, strict=True):
        assert_same(got, expected)


@pytest.mark.parametrize("name", ["memory", "local", "longnet", "hierarchical", "aft-full"])
@torch.no_grad()
def test_documents_may_interleave_and_need_no_positions(name, device):
    routed = partial(ag.Colt5FeedForward, num_heavy_tokens=2)
    net = network(name, device, ag.Encoder, feed_forward=lambda dim, mult: routed(dim))
    ids, labels = random_ids(2, 30, device=device), random_ids(2, 30, device=device) % 4 - 2
    logits = net(ids, pattern=patterns.documents(labels))
    for b, label in torch.cartesian_prod(torch.arange(2), torch.arange(-2, 2)).tolist():
        members = labels[b] == label
        assert_same(logits[b, members], net(ids[b, members][None])[0])


@pytest.mark.parametrize(("name", "flags"), [("global", "global_mask"), ("landmark", "is_mem")])
def test_flags_stay_with_their_tokens(name, flags, device):
    net = network(name, device, positions="rotary")
    documents = [random_ids(n, device=device) for n in (11, 14)]
    marks = [torch.rand(len(x), device=device) < 0.3 for x in documents]
    pairs = zip(documents, marks, strict=True)
    alone = torch.cat([net(x[None], **{flags: y[None]})[0] for x, y in pairs])
    assert_same(
        net(**pack_documents(documents)._asdict(), **{flags: torch.cat(marks)[None]})[0], alone
    )
    ids, mask = pad_batch(documents)
    ours = net(ids, mask, cache=net.new_cache(), **{flags: pad_sequence(marks, batch_first=True)})
    assert_same(ours[mask], alone)


def test_unpacking_takes_few_calls_and_little_padding():
    layer, shapes = ag.HierarchicalAttention(8, 2), []
    layer.q_proj.register_forward_pre_hook(lambda _, inputs: shapes.append(inputs[0].shape[:2]))
    offsets = torch.tensor([0, 3000, *range(1, 50), *[1] * 500]).cumsum(0)
    layer(torch.ones(1, offsets[-1], 8), pattern=patterns.packed(offsets))
    assert len(shapes) <= 11
    assert sum(shape.numel() for shape in shapes) < 1.5 * offsets[-1]


@pytest.mark.parametrize("name", ["memory", "hash", "longnet"])
def test_packing_in_place_compiles_to_one_graph(name, device):
    net = network(name, device, positions="rotary")
    packed = pack_documents([random_ids(n, device=device) for n in (7, 13, 9)], 22)._asdict()
    torch.compiler.reset()
    assert_same(torch.compile(net, fullgraph=True, backend="eager")(**packed), net(**packed))


@torch.no_grad()
def test_steps_compile_to_one_graph(device):
    net, ids = network("local", device, positions="rotary"), random_ids(2, 3, device=device)
    torch.compiler.reset()
    step, cache = torch.compile(net, fullgraph=True, backend="aot_eager"), net.new_cache()
    assert_same(torch.cat([step(x, cache=cache) for x in ids.split(1, 1)], 1), net(ids))


def test_a_replaced_layer_gets_the_padding_that_it_takes(device):
    net, ids = network("self", device, ag.Encoder), random_ids(9, device=device)
    routed = precise(ag.Colt5FeedForward(WIDTH, num_heavy_tokens=2), device)
    net.attn_layers.layers[0].feed_forward.layer = routed
    assert_same(net(*pad_batch([ids[:3], ids]))[0, :3], net(ids[None, :3])[0])


@pytest.mark.parametrize(
    ("pattern", "message"),
    [
        (lambda: patterns.packed(torch.tensor([0, 3, 2])), "never to fall"),
        (lambda: patterns.packed(torch.tensor([0, 5])), "between 0 and N=4"),
        (lambda: patterns.documents(torch.arange(3)), r"documents got shape \[1, 3\]"),
        (lambda: patterns.documents(torch.arange(4)) & patterns.causal(), "packs_in_place"),
    ],
)
def test_bad_documents_are_named(pattern, message):
    with pytest.raises(ValueError, match=message):
        WindowWithPrefix(8, 2)(torch.ones(1, 4, 8), pattern=pattern())


@pytest.mark.parametrize(
    ("name", "positions"), [("local", "learned"), ("self", "alibi"), ("longnet", "learned")]
)
@torch.no_grad()
def test_a_later_piece_may_be_padded_on_the_left(name, positions, device):
    net, ids = network(name, device, positions=positions), random_ids(2, 9, device=device)
    cache = net.new_cache()
    net(ids[:, :3], cache=cache)
    logits = net(*pad_batch([ids[0, 3:4], ids[1, 3:]], side="left"), cache=cache)
    assert_same(logits[0, -1], net(ids[:1, :4])[0, -1])
    assert_same(logits[1], net(ids[1:])[0, 3:])


@pytest.mark.parametrize("paged", [False, True])
@pytest.mark.parametrize(
    "where",
    ["attn_layers.layers.0.attention.layer.out_proj", "attn_layers.final_norm", "to_logits"],
)
@torch.no_grad()
def test_a_step_can_be_retried_after_ctrl_c(where, paged, device):
    net, ids = network("self", device), random_ids(2, 9, device=device)
    cache = net.new_paged_cache() if paged else net.new_cache()
    net(ids[:, :4], cache=cache)
    with (
        net.get_submodule(where).register_forward_hook(interrupt),
        pytest.raises(KeyboardInterrupt),
    ):
        net(ids[:, 4:], cache=cache)
    assert_same(net(ids[:, 4:], cache=cache), net(ids)[:, 4:])


@torch.no_grad()
def test_a_blockwise_step_can_be_retried(device):
    block = precise(ag.BlockwiseParallel(4, 4, WIDTH, HEADS, None, WIDTH), device)
    x = torch.randn(2, 9, WIDTH).to(block.fc_out.weight)
    expected = block(x, None, None)
    block(x[:, :4], None, None, init_cache=True)
    with block.fc_out.register_forward_hook(interrupt), pytest.raises(KeyboardInterrupt):
        block(x[:, 4:], None, None)
    assert_same(block(x[:, 4:], None, None), expected[:, 4:])


@pytest.mark.parametrize("paged", [False, True])
def test_a_cache_outlives_inference_mode(paged, device):
    net, ids = network("self", device), random_ids(2, 9, device=device)
    with torch.inference_mode():
        cache = net.new_paged_cache() if paged else net.new_cache()
        net(ids[:, :4], cache=cache)
    with torch.no_grad():
        assert_same(net(ids[:, 4:], cache=cache), net(ids)[:, 4:])
