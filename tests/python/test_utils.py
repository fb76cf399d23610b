import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.testing import assert_close

import AttentionGrid as ag
from AttentionGrid.utils import pack_documents, pad, pad_batch, unpad


@given(st.lists(st.integers(0, 9), min_size=1, max_size=6), st.sampled_from(["left", "right"]))
def test_padding_and_unpadding_undo_each_other(device, lengths, side):
    rows = [torch.randn(n, 3, device=device, requires_grad=True) for n in lengths]
    x, mask = pad_batch(rows, 7, side)
    assert torch.equal(x, torch.nn.utils.rnn.pad_sequence(rows, True, 7, side))
    tokens, offsets = unpad(x, mask)
    assert (offsets.dtype, offsets.diff().tolist()) == (torch.int32, lengths)
    assert torch.equal(pad(tokens, mask, 7), x)
    gradients = torch.autograd.grad(tokens, rows, tokens)
    assert torch.equal(torch.cat(gradients), torch.cat(rows))


def test_documents_fill_rows_in_order(device):
    rows = [[1, 2], [], [3, 4, 5], [6, 7, 8, 9], [10]]
    assert pad_batch(rows[:2])[0].tolist() == [[1, 2], [0, 0]]
    packed = pack_documents([torch.tensor(x, device=device) for x in rows], 6, -1)
    assert packed.ids.tolist() == [[1, 2, 3, 4, 5, -1], [6, 7, 8, 9, 10, -1]]
    assert packed.positions.tolist() == [[0, 1, 0, 1, 2, 0], [0, 1, 2, 3, 0, 0]]
    v = packed.ids[:, None, :, None].float()
    means = ag.attention(0 * v, 0 * v, v, packed.pattern)[:, 0, :, 0][packed.mask]
    assert_close(means.cpu(), torch.tensor([1.5] * 2 + [4] * 3 + [7.5] * 4 + [10]))
    assert pack_documents(rows).ids.tolist() == [list(range(1, 11))]


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: pad_batch([]), "got no sequence"),
        (lambda: pad_batch([[1], [1.5]]), "sequence 1 is torch.float32"),
        (lambda: pad_batch([[1]], side="top"), "side is 'top'"),
        (lambda: pack_documents([[1], [1, 2, 3]], 2), "document 1 has 3 tokens"),
        (lambda: pack_documents([[1]], 2.0), "length is 2.0"),
        (lambda: unpad(torch.ones(2, 3), torch.ones(2, 3)), "mask is torch.float32"),
        (lambda: unpad(torch.ones(2, 4), torch.ones(2, 3) > 0), r"start with \[2, 3\]"),
        (lambda: pad(torch.ones(1, 4), torch.ones(2, 3) > 0), "expected 6 rows"),
    ],
)
def test_bad_batches_are_named(call, message):
    with pytest.raises(ValueError, match=message):
        call()
