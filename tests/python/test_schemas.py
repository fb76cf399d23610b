"""Eager calls, meta tensors and compilers all take an op's results and checks from its schema."""

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import AttentionGrid as ag
from manual import ROOT, read
from op_table import each_op
from test_process import run

X = torch.zeros(1, 4, 5, 8)


def layout(x):
    return (
        x.dtype,
        x.shape,
        [step for step, size in zip(x.stride(), x.shape, strict=True) if size > 1],
    )


class AlsoOnMeta(TorchDispatchMode):
    calls = 0

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        results = op(*args, **kwargs or {})
        if op.namespace == "attentiongrid":

            def on_meta(x):
                return torch.empty_strided(x.shape, x.stride(), dtype=x.dtype, device="meta")

            described = op(*torch.utils._pytree.tree_map_only(torch.Tensor, on_meta, args))
            assert [*map(layout, described)] == [*map(layout, results)], op
            self.calls += 1
        return results


@each_op()
def test_meta_results_have_the_layout_of_real_ones(op):
    arguments = op.draw(dtype=torch.bfloat16)
    with AlsoOnMeta() as mode:
        op.train(arguments)
        for name in set(op.tensors) - set(op.written):
            x = arguments[name]
            reversed_axes = range(x.ndim)[::-1]
            op.train(
                arguments | {name: x.permute(*reversed_axes).contiguous().permute(*reversed_axes)}
            )
    assert mode.calls > 0


def test_meta_tensors_are_checked():
    q = X.to("meta")
    with pytest.raises(
        ValueError, match=r"attention: v must have shape .*Nk=5.*got \[1, 4, 4, 8\]"
    ):
        ag.attention(q, q, q[:, :, 1:])
    with pytest.raises(ValueError, match="block_size must be at least 1"):
        ag.hierarchical_attention(q, q, q, 0)


def test_a_size_that_depends_on_values():
    def function(x, keep):
        x = x.index_select(2, keep.nonzero()[:, 0])
        return ag.hierarchical_attention(x, x, x, 2)

    x, keep = torch.randn(1, 2, 9, 4), torch.arange(9) % 3 > 0
    with torch._dynamo.config.patch(capture_dynamic_output_shape_ops=True):
        compiled = torch.compile(function, fullgraph=True, backend="eager")
        torch.testing.assert_close(compiled(x, keep), function(x, keep))


def test_a_function_refuses_in_its_own_words():
    with pytest.raises(
        ValueError, match=r"^scaled_dot.*: the head dimension of query must .* got 1025"
    ):
        ag.scaled_dot_product_attention(*torch.zeros(3, 1, 1, 1, 1025))
    with pytest.raises(TypeError, match=r"^paged_attention: .* keyword argument 'soft_cap'"):
        ag.paged_attention(X, X, X, None, None, soft_cap=2.0)


def test_the_manual_shows_schemas_as_they_are():
    sources = "".join(path.read_text() for path in ROOT.glob("src/ops/schemas/*.cpp"))
    shown = read(ROOT / "docs/new_op.md").code("formula")
    assert [text in sources for text in shown] == [True, True]


def test_a_result_owns_ordinary_storage():
    out = ag.attention(X, X, X)
    assert out.untyped_storage().resizable()
    assert out._base is None


def test_an_exchange_table_without_describe():
    """DLPack lets a framework leave that entry out."""
    run("""
import ctypes, torch
from AttentionGrid import attention, reference

api, name = ctypes.pythonapi, b"dlpack_exchange_api"
api.PyCapsule_GetPointer.restype, api.PyCapsule_New.restype = ctypes.c_void_p, ctypes.py_object
address = api.PyCapsule_GetPointer(ctypes.py_object(torch.Tensor.__dlpack_c_exchange_api__), name)
Table = ctypes.c_void_p * 7
table = Table(*Table.from_address(address))
table[5] = None
torch.Tensor.__dlpack_c_exchange_api__ = api.PyCapsule_New(table, name, None)

q, k, v = (torch.randn(2, 9, 3, 8).transpose(1, 2) for _ in range(3))
reference.assert_matches(attention, reference.attention, q=q, k=k, v=v)
attention(q, k, v, mask=torch.rand(9, 9) < 0.5)
assert q._use_count() == 1
""")
