import pytest
import torch

from AttentionGrid import attention, merge_attention, reference
from cases import Shape

pytestmark = pytest.mark.usefixtures("poisoned")
EMPTY = (0, -torch.inf)


@pytest.mark.parametrize("dtype", reference.DTYPES, ids=reference.dtype_name)
@pytest.mark.parametrize("count", [1, 2, 19])
def test_results_and_gradients(device, count, dtype):
    inputs = {
        f"out {i}": torch.randn(2, 7, 3, 13).to(device, dtype).transpose(1, 2) for i in range(count)
    }
    inputs |= {f"lse {i}": 3 * torch.randn(2, 3, 7, device=device) for i in range(count)}

    def through(merge):
        return lambda **x: merge(list(x.values())[:count], list(x.values())[count:])

    reference.assert_matches(through(merge_attention), through(reference.merge_attention), **inputs)


def test_attention_over_pieces_of_the_keys_equals_the_whole(device):
    def in_pieces(q, k, v):
        pieces = zip(k.split(40, dim=2), v.split(40, dim=2), strict=True)
        parts = [attention(q, *piece, return_lse=True) for piece in pieces]
        return merge_attention(*zip(*parts, strict=True))

    inputs = dict(zip("qkv", Shape().draw(device), strict=True))
    reference.assert_matches(
        in_pieces, lambda **x: reference.attention(**x, return_lse=True), **inputs
    )


@pytest.mark.parametrize(
    ("first", "second", "expected"),
    [((1, 0), (2, 100), (2, 100)), (EMPTY, (2, 100), (2, 100)), (EMPTY, EMPTY, EMPTY)],
)
def test_extreme_and_empty_parts(device, first, second, expected):
    for parts in ([first, second], [second, first]):
        values = torch.tensor(parts, dtype=torch.float32, device=device, requires_grad=True)
        out, lse = merge_attention(values[:, 0].view(2, 1, 1, 1, 1), values[:, 1].view(2, 1, 1, 1))
        assert (out.item(), lse.item()) == expected
        torch.autograd.backward([out, lse], [torch.ones_like(out), torch.ones_like(lse)])
        assert values.grad.isfinite().all()


@pytest.mark.usefixtures("on_device")
def test_compiled_vmap_of_grad():
    outputs, lses = torch.randn(3, 2, 1, 2, 5, 4), torch.randn(3, 2, 1, 2, 5)

    def gradients(merge):
        def loss(outputs, lses):
            return merge(outputs.unbind(), lses.unbind())[0].sin().sum()

        return torch.vmap(torch.func.grad(loss, argnums=(0, 1)))

    compiled = torch.compile(gradients(merge_attention), fullgraph=True, backend="aot_eager")
    torch.testing.assert_close(
        compiled(outputs, lses), gradients(reference.merge_attention)(outputs, lses)
    )


def test_parts_that_do_not_match():
    out, lse = torch.ones(1, 2, 3, 4), torch.ones(1, 2, 3)
    with pytest.raises(ValueError, match="same positive length, got 2 and 1"):
        merge_attention([out, out], [lse])
    with pytest.raises(ValueError, match=r"merge_attention: .* got \[1, 2, 2, 4\]"):
        merge_attention([out, out[:, :, :2]], [lse, lse])
