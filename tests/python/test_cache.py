import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from AttentionGrid import KVCache


def numbered(first, count, device="cpu", batch=2):
    return (
        torch.arange(first, first + count)
        .float()
        .view(1, 1, -1, 1)
        .expand(batch, 2, -1, 3)
        .to(device)
    )


def address(x):
    return x.untyped_storage().data_ptr()


@settings(max_examples=100)
@given(
    window=st.none() | st.integers(0, 9),
    pieces=st.lists(st.tuples(st.integers(0, 20), st.booleans()), min_size=1, max_size=12),
    data=st.data(),
)
def test_each_sequence_keeps_its_latest_tokens_in_order(window, pieces, data, device):
    cache, histories, first = KVCache(window=window), [[], []], 0
    for count, ragged in pieces:
        ends = [data.draw(st.integers(0, count)) if ragged else count for _ in histories]
        begins = [data.draw(st.integers(0, end)) if ragged else 0 for end in ends]
        spans = [[b <= i < e for i in range(count)] for b, e in zip(begins, ends, strict=True)]
        mask = torch.tensor(spans, dtype=torch.bool, device=device) if ragged else None
        x = numbered(first, count, device)
        k, v, key_mask = cache.append(x, -x, mask, twice=2 * x[:, :1, :, 0])

        assert torch.equal(v, -k)
        assert torch.equal(cache["twice"], 2 * k[:, :1, :, 0])
        for b, history in enumerate(histories):
            earlier = history if window is None else history[max(len(history) - window, 0) :]
            new = list(range(first + begins[b], first + ends[b]))
            valid = [True] * len(cache) if key_mask is None else key_mask[b].tolist()
            pairs = zip(k[b, 0, :, 0].tolist(), valid, strict=True)
            slots = [token if is_valid else None for token, is_valid in pairs]
            held = [token for token in slots if token is not None]
            assert len(held) >= len(earlier + new)
            assert held == (history + new)[len(history + new) - len(held) :]
            if new:  # The new tokens keep their slots, and the others come right before them.
                end = len(cache) - count + ends[b]
                assert slots[end - len(held) : end] == held
            history += new
        assert cache.lengths.tolist() == [len(history) for history in histories]
        first += count


def test_growth_copies_rarely():
    cache, moves, last = KVCache(), 0, None
    for step in range(1000):
        k, _, _ = cache.append(numbered(step, 1), numbered(step, 1))
        moves, last = moves + (address(k) != last), address(k)
    assert moves <= 7


@pytest.mark.parametrize("capacity", [None, 11, 30])
def test_a_window_stays_in_bounded_storage(capacity):
    cache, sizes, views = KVCache(capacity, window=10), set(), []
    for step in range(300):
        k, _, _ = cache.append(numbered(step, 1), numbered(step, 1))
        assert torch.equal(k, numbered(max(step - 10, 0), min(step, 10) + 1))
        sizes.add(k.untyped_storage().nbytes() // numbered(0, 1).numel() // 4)
        views.append(k)
    assert max(sizes) <= 32
    assert len({address(k) for k in views}) <= 300 // 10


def test_a_long_prompt_does_not_keep_its_storage_in_a_window():
    cache = KVCache(window=10)
    cache.append(numbered(0, 1000), numbered(0, 1000))
    k, _, _ = cache.append(numbered(1000, 1), numbered(1000, 1))
    assert k.untyped_storage().nbytes() <= 32 * numbered(0, 1).numel() * 4


@pytest.mark.parametrize(
    ("k", "v", "options", "message"),
    [
        (numbered(0, 3), numbered(0, 3), {}, "3 more slots after 4; expected at most capacity=6"),
        (numbered(0, 1), numbered(0, 2), {}, r"v is torch.float32 of shape \[2, 2, 2, 3\]"),
        (numbered(0, 1).half(), numbered(0, 1), {}, "k is torch.float16"),
        (numbered(0, 1, batch=1), numbered(0, 1, batch=1), {}, r"of shape \[2, 2, 1, 3\] on cpu$"),
        (numbered(0, 1), numbered(0, 1), {"mask": torch.ones(2, 5) > 0}, "mask is"),
        (numbered(0, 1), numbered(0, 1), {"extra": numbered(0, 1)}, "as before"),
    ],
)
def test_a_refused_piece_leaves_the_cache_intact(k, v, options, message):
    cache = KVCache(capacity=6)
    cache.append(numbered(0, 4), numbered(0, 4))
    with pytest.raises(ValueError, match=message):
        cache.append(k, v, **options)
    k, v, key_mask = cache.append(numbered(4, 2), numbered(4, 2))
    assert torch.equal(k, numbered(0, 6))
    assert torch.equal(v, k)
    assert key_mask is None


@pytest.mark.usefixtures("on_device")
def test_select_reorders_the_sequences_and_clear_forgets_them():
    cache, x = KVCache(), torch.randn(2, 1, 3, 4)
    cache.append(x, x, torch.tensor([[False, True, True], [True, True, True]]))
    cache.select(torch.tensor([1, 1, 0]))
    assert torch.equal(cache["k"], x[[1, 1, 0]])
    assert cache.lengths.tolist() == [3, 3, 2]
    cache.clear()
    assert torch.equal(cache.append(x, x)[0], x)


@pytest.mark.parametrize("window", [None, 4])
def test_cropping_takes_back_the_last_slots(window):
    cache = KVCache(window=window)
    cache.append(numbered(0, 9), numbered(0, 9))
    cache.append(numbered(9, 3), numbered(9, 3), torch.tensor([[True] * 3, [True, True, False]]))
    with pytest.raises(ValueError, match=f"expected at most {3 if window else 12}"):
        cache.crop(4 if window else 13)
    cache.crop(2)
    assert cache.lengths.tolist() == [10, 10]
    k = cache.append(numbered(20, 1), numbered(20, 1))[0]
    assert k[:, 0, -5:, 0].tolist() == [[6, 7, 8, 9, 20]] * 2
