import pytest
import torch

from AttentionGrid import LandmarkAttention, insert_landmarks
from AttentionGrid.reference import landmark_attention


def formula(layer, x, is_mem):
    q, k, v = (layer.split_heads(p(x)) for p in (layer.q_proj, layer.k_proj, layer.v_proj))
    return layer.output(landmark_attention(q, k, v, is_mem, top_k=layer.top_k), None)


@pytest.mark.parametrize("top_k", [None, 2])
@pytest.mark.parametrize("length", [1, 4, 20, 23])
def test_inserts_the_mean_of_each_block_and_strips_it(device, length, top_k):
    layer = LandmarkAttention(16, 2, block_size=5, top_k=top_k).to(device)
    x = torch.randn(2, length, 16, device=device, requires_grad=True)
    pieces = []
    for block in x.split(4, dim=1):
        pieces += [block, block.mean(1, keepdim=True) + layer.landmark]
    woven = torch.cat(pieces, dim=1)[:, : length + length // 4]
    is_mem = torch.arange(woven.shape[1], device=device) % 5 == 4

    ours, expected = layer(x), formula(layer, woven, is_mem)[:, ~is_mem]
    torch.testing.assert_close(ours, expected)
    upstream, leaves = torch.randn_like(ours), [x, *layer.parameters()]
    torch.testing.assert_close(
        *(torch.autograd.grad(y, leaves, upstream) for y in (ours, expected))
    )


def test_given_landmarks_stay_in_the_sequence_and_the_cache(device):
    layer = LandmarkAttention(16, 4, top_k=2, num_kv_heads=2).to(device)
    x, is_mem = torch.randn(2, 30, 16, device=device), torch.rand(2, 30, device=device) < 0.3
    whole = layer(x, is_mem=is_mem)
    torch.testing.assert_close(whole, formula(layer, x, is_mem))
    torch.testing.assert_close(layer(x, is_mem=is_mem[0])[0], whole[0])
    cache = layer.new_cache()
    steps = [layer(x[:, i : i + 3], None, is_mem[:, i : i + 3], cache) for i in range(0, 30, 3)]
    torch.testing.assert_close(torch.cat(steps, dim=1), whole)


@torch.no_grad()
def test_cached_sequences_close_their_blocks_at_different_steps(device):
    layer = LandmarkAttention(16, 2, block_size=4, top_k=2).to(device)
    x, mask = torch.randn(3, 24, 16, device=device), torch.rand(3, 24, device=device) < 0.7
    mask[:, 12:] = True
    cache, order = layer.new_cache(24), torch.tensor([2, 0, 0], device=device)
    steps = [layer(x[:, i : i + 6], mask[:, i : i + 6], cache=cache)[order] for i in (0, 6)]
    cache.select(order)
    steps += [layer(x[order, i : i + 1], cache=cache) for i in range(12, 24)]
    for row, y in zip(order, torch.cat(steps, dim=1), strict=True):
        torch.testing.assert_close(y[mask[row]], layer(x[row, mask[row]][None])[0])
    with pytest.raises(ValueError, match="capacity=24"):
        layer(x[:, :1], cache=cache)


def test_insert_landmarks(device):
    ids = torch.arange(1, 11, device=device).view(2, 5)
    woven, is_mem, mask = insert_landmarks(ids, 99, block_size=3)
    assert woven.tolist() == [[1, 2, 99, 3, 4, 99, 5], [6, 7, 99, 8, 9, 99, 10]]
    assert torch.equal(is_mem, woven == 99)
    assert mask is None

    woven, is_mem, mask = insert_landmarks(ids, 99, 3, (ids > 1) & (ids < 9))
    assert woven.tolist() == [[0, 2, 3, 99, 4, 5, 99], [0, 0, 0, 6, 7, 99, 8]]
    assert torch.equal(is_mem, woven == 99)
    assert torch.equal(mask, woven != 0)


@pytest.mark.parametrize(("name", "value"), [("block_size", 1), ("top_k", 0), ("causal", False)])
def test_bad_settings_are_named(name, value):
    with pytest.raises(ValueError, match=f"LandmarkAttention: {name} is {value}"):
        LandmarkAttention(16, 2, **{name: value})


def test_bad_sequences_are_named():
    with pytest.raises(ValueError, match="LandmarkAttention: is_mem"):
        LandmarkAttention(16, 2)(torch.zeros(1, 5, 16), is_mem=torch.zeros(4, dtype=torch.bool))
    with pytest.raises(ValueError, match="insert_landmarks: ids"):
        insert_landmarks(torch.zeros(5, dtype=torch.long), 9)
    with pytest.raises(ValueError, match="insert_landmarks: block_size"):
        insert_landmarks(torch.zeros(1, 5, dtype=torch.long), 9, block_size=1)
