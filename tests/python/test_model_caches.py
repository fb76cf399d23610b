"""A model's caches: the paged one, and those that are given in error."""

from functools import partial

import pytest
import torch

import AttentionGrid as ag
from AttentionGrid.utils import pad_batch
from mechanisms import MECHANISMS, WIDTH
from test_models import FACTORIES, LENGTH, assert_same, precise, random_ids, transformer


@pytest.fixture(autouse=True)
def inference():
    with torch.no_grad():
        yield


@pytest.mark.parametrize("options", [{}, {"rotary_pos_emb": True}, {"alibi_pos_bias": True}])
def test_sequences_fork_leave_and_join_a_paged_cache(options, device):
    default = partial(ag.Attention, dim_head=8, qk_norm=True, max_attend_past=5, kv_heads=2)
    mixed = [default, FACTORIES["local"], FACTORIES["longnet"]]
    net = precise(transformer(ag.Decoder, mixed, 3, **options), device)
    cache, histories = net.new_paged_cache(9, page_size=4), []

    def step(*counts):
        pieces = [random_ids(count, device=device) for count in counts]
        ids, mask = pad_batch(pieces)
        logits = net(ids, None if mask.all() else mask, cache=cache)
        for b, piece in enumerate(pieces):
            histories[b] = torch.cat([histories[b], piece])
            if len(piece):
                assert_same(logits[b, : len(piece)], net(histories[b][None])[0, -len(piece) :])

    def join():
        cache.add()
        histories.append(random_ids(0, device=device))

    join()
    join()
    step(9, 2)
    step(1, 1)
    cache.select(torch.tensor([0, 0], device=device))
    histories[1] = histories[0]
    join()
    step(1, 0, LENGTH - 1)  # More slots than max_seq_len have now been passed.
    step(1, 1, 1)
    assert (cache.lengths.tolist(), cache.pages_in_use) == ([12, 11, 12], 2 + 1 + 1 + 3)
    if not options:
        with pytest.raises(ValueError, match="got 13 tokens; expected at most max_seq_len=12"):
            step(1, 1, 1)


def test_a_full_pool_refuses_a_step_and_loses_nothing(device):
    net, ids = precise(transformer(ag.Decoder, depth=2), device), random_ids(1, 9, device=device)
    cache = net.new_paged_cache(2, page_size=4)
    net(ids[:, :3], cache=cache)
    with pytest.raises(ValueError, match="num_pages=2"):
        net(ids[:, 3:], cache=cache)
    assert_same(net(ids[:, 3:8], cache=cache), net(ids[:, :8])[:, 3:])


@pytest.mark.parametrize("name", ["memory", "global", "cross", "hash", "landmark", "aft-simple"])
def test_a_layer_that_is_more_than_a_pattern_gets_no_paged_cache(name):
    with pytest.raises(ValueError, match="of layer 1 cannot read a paged cache"):
        transformer(ag.Decoder, [None, FACTORIES[name]], 2).new_paged_cache()


def test_a_failed_step_is_never_continued_from_a_state_that_is_no_cache(device):
    short = partial(ag.AFTFull, seq_len=4)
    net = precise(transformer(ag.Decoder, [FACTORIES["own"], short], 2), device)
    cache, ids = net.new_cache(), random_ids(1, 6, device=device)
    net(ids[:, :3], cache=cache)
    with pytest.raises(ValueError, match="got 2 sequences"):
        net(ids.expand(2, -1), cache=cache)
    with pytest.raises(ValueError, match="seq_len=4"):
        net(ids[:, 3:], cache=cache)
    with pytest.raises(ValueError, match="whose state is no Cache"):
        net(ids[:, 3:4], cache=cache)
    cache.clear()
    assert_same(net(ids[:, :4], cache=cache), net(ids[:, :4]))


def test_flags_select_sequences_as_indices_do(device):
    net, ids = precise(transformer(ag.Decoder), device), random_ids(3, 5, device=device)
    cache, unfinished = net.new_cache(), torch.tensor([True, False, True], device=device)
    net(ids[:, :4], cache=cache)
    cache.select(unfinished)
    assert_same(net(ids[unfinished, 4:], cache=cache), net(ids[unfinished])[:, 4:])


def test_a_model_names_a_cache_that_is_not_its_own():
    net, other = transformer(ag.Decoder), transformer(ag.Decoder, depth=2)
    for cache, message in [(ag.PagedKVCache(), "a PagedKVCache"), (other.new_cache(), "2 parts")]:
        with pytest.raises(ValueError, match=message):
            net(random_ids(1, 2), cache=cache)


@pytest.mark.parametrize("mechanism", MECHANISMS, ids=lambda m: m.name)
def test_a_layer_names_a_wrong_kind_of_argument(mechanism):
    layer, x = mechanism.build(True), torch.ones(1, 2, WIDTH)
    with pytest.raises(TypeError, match="x is a ndarray; expected a tensor"):
        layer(x.numpy())
    with pytest.raises(TypeError, match="mask is a list; expected a tensor"):
        layer(x, mask=[[True, True]])
    with pytest.raises(ValueError, match="got a ModelCache; expected the cache that new_cache"):
        layer(x, cache=ag.ModelCache([]))


def test_a_window_that_is_widened_widens_the_cache(device):
    layer = precise(ag.LocalAttention(WIDTH, 2, 1, causal=True), device)
    layer.window_size = 6
    x, cache = torch.randn(1, 9, WIDTH).to(layer.q_proj.weight), layer.new_cache()
    assert_same(torch.cat([layer(y, cache=cache) for y in x.split(1, 1)], 1), layer(x))
