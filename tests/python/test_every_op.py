"""The faults of layout, size and framework, for every function in `op_table.py`."""

import gc
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode

import AttentionGrid as ag
from op_table import OPS, SIZES, each_op


def assert_alike(ours, expected, device):
    tolerance = 2e-3 if device.type == "cuda" else 2e-5
    assert_close(ours, expected, atol=tolerance, rtol=tolerance)


def fresh(op, arguments):
    return arguments | {name: arguments[name].clone() for name in op.written}


def test_the_table_has_every_function():
    functions = {
        name
        for name in dir(ag)
        if name.islower() and ".ops." in getattr(getattr(ag, name), "__module__", "")
    }
    assert functions - {"report"} <= {op.name.split()[0] for op in OPS}


def layouts(x, writable=False):
    yield torch.cat([x.flatten()[:1], x.flatten()])[1:].view_as(x)
    for axis in range(x.ndim):
        yield x.movedim(axis, -1).contiguous().movedim(-1, axis)
        yield x.repeat_interleave(2, axis)[(slice(None),) * axis + (slice(None, None, 2),)]
        if not writable:
            yield x.narrow(axis, 0, 1).expand_as(x)


@each_op()
@pytest.mark.usefixtures("poisoned")
def test_any_layout_equals_a_contiguous_copy(op, device):
    arguments = op.draw(device, N=19, M=20, D=18)
    for name in op.tensors:
        for x in layouts(arguments[name], name in (*op.written, "page_table")):
            expected = op.train(fresh(op, arguments) | {name: x.clone().contiguous()})
            assert_alike(op.train(fresh(op, arguments) | {name: x}), expected, device)
    for index in range(13 if op.trains else 0):

        def strided(x, index=index):
            return [*layouts(x)][index % (1 + 3 * x.ndim)]

        expected = op.train(arguments, change_upstream=lambda x, f=strided: f(x).contiguous())
        assert_alike(op.train(arguments, change_upstream=strided), expected, device)


@each_op()
@pytest.mark.usefixtures("poisoned")
def test_each_axis_empty(op, device):
    for axes in ("B", "HG", "H", "N", "M", "D", "E", "NM"):
        arguments = op.draw(device, **dict.fromkeys(axes, 0))
        for x in op.train(arguments):
            assert not x.isnan().any(), axes


@each_op()
def test_a_batch_stride_of_two_to_the_thirty(op, device):
    # On the CPU only the pages that are touched take memory.
    arguments = op.draw(device, torch.bfloat16, B=3)
    expected = op.train(fresh(op, arguments))
    for name in op.tensors:
        x = arguments[name]
        if x.ndim < 2 or len(x) > 3 or (x.is_cuda and x.itemsize > 2):
            continue
        memory = torch.UntypedStorage(x.itemsize * (2**31 + x.numel()), device=device)
        far = x.new_empty(0).set_(memory, 0, x.shape, (2**30, *x.stride()[1:])).copy_(x)
        assert_close(op.train(fresh(op, arguments) | {name: far}), expected)


@each_op(lambda op: op.maps and not op.name.startswith(("linear_cross", "patterns")))
@pytest.mark.parametrize("axis", "BH")
def test_more_sequences_or_heads_than_a_grid_axis_holds(op, axis, device):
    """The results for the last sequence or head equal those of a call on it alone."""
    sizes = dict.fromkeys(SIZES, 1) | {"M": 2, "D": 2}
    wide = sizes | dict.fromkeys("B" if axis == "B" else "HG", 65537)
    arguments, small = op.draw(device, **wide), op.draw(device, **sizes)

    def last(x, like):
        return x[tuple(slice(-size, None) for size in like.shape)]

    for name in op.tensors:
        small[name] = last(arguments[name], small[name])
    shared = {"relative_bias", "sinks", "band", "kernel"} if axis == "B" else {"band", "bias"}
    shared |= {"weight", "bias"} if op.name == "causal_conv1d" else set()
    learned = [name for name in op.learned(small) if name not in shared]
    ours = op.train(arguments, learned, torch.ones_like)
    expected = op.train(small, learned, torch.ones_like)
    assert_alike(list(map(last, ours, expected)), expected, device)


LARGE = {  # The sizes of one sequence, of 2^20 elements in its first tensor.
    "attention of q, k and v": {"H": 512, "M": 16, "D": 128},
    "hierarchical_attention causal": {"H": 128, "G": 1, "N": 16, "M": 16, "D": 512, "E": 1},
    "fused_landmark_attention top_k=None": {"H": 128, "G": 1, "N": 16, "M": 8, "D": 512, "E": 1},
    "merge_attention": {"H": 128, "N": 16, "E": 512},
    "aft local": {"H": 64, "M": 128, "D": 128},
    "causal_conv1d": {"M": 1024, "D": 1024},
    "rotary_embedding": {"H": 128, "N": 16, "D": 512},
    "sort_bucketed_attention": {"H": 128, "N": 16, "D": 512},
}


@pytest.mark.slow
@each_op(lambda op: op.name in LARGE)
def test_more_than_two_to_the_thirty_one_elements(op, device):
    """Of the first tensor, and of most results. The other inputs are expanded."""
    arguments = op.draw(device, torch.bfloat16, B=1, **LARGE[op.name])
    batch = 2**31 // arguments[op.tensors[0]].numel() + 1
    large = {
        name: arguments[name].expand(batch, *arguments[name].shape[1:])
        for name in op.tensors
        if op.arguments[name].axes.startswith("B")
    }
    large[op.tensors[0]] = large[op.tensors[0]].contiguous()
    for ours, expected in zip(op(**arguments | large), op(**arguments), strict=True):
        assert_close(ours[[0, batch // 2, -1]], torch.cat([expected] * 3))


@each_op(lambda op: op.trains)
def test_only_one_input_needs_a_gradient(op, device):
    arguments = op.draw(device)
    names = op.learned(arguments)
    expected = op.train(arguments)[-len(names) :]
    for name, gradient in zip(names, expected, strict=False):
        assert_alike(op.train(arguments, [name])[-1], gradient, device)


@each_op(lambda op: op.autocasts)
def test_autocast_takes_mixed_dtypes(op, device):
    arguments = op.draw(device)
    floats = [name for name in op.tensors if arguments[name].is_floating_point()]
    inputs = [
        x for x in floats if x in ("q", "k", "v", "query", "key", "value", "hidden", "weight")
    ]
    lowered = {name: arguments[name].bfloat16() for name in inputs}
    with torch.autocast(device.type, torch.bfloat16):
        ours = op.train(arguments | {inputs[-1]: lowered[inputs[-1]]})
        expected = op.train(arguments | lowered)
    assert ours[0].dtype is expected[0].dtype
    assert_close(ours, expected, check_dtype=False, atol=0.05, rtol=0.02)


@each_op(lambda op: op.maps)
def test_vmap_equals_a_loop(op, device):
    samples = [op.draw(device) for _ in range(2)]
    for names in (op.tensors, op.tensors[:1], op.tensors[-1:]):

        def function(mapped):
            return op(**samples[0] | mapped)

        ours = torch.vmap(function)({x: torch.stack([s[x] for s in samples]) for x in names})
        for index, sample in enumerate(samples):
            expected = function({name: sample[name] for name in names})
            assert_alike([x[index] for x in ours], expected, device)


@each_op(lambda op: op.compiles and not op.name.startswith("patterns"))
def test_one_graph_serves_other_sizes(op):
    torch.compiler.reset()
    function = torch.compile(op.function, fullgraph=True, dynamic=True, backend="aot_eager")
    compiled = type(op)(**vars(op) | {"function": function})
    for stance, batch, nq, nk in (("default", 9, 11, 28), ("fail_on_recompile", 10, 13, 36)):
        arguments = op.draw(B=batch, N=nq, M=nk)
        with torch.compiler.set_stance(stance):
            ours = compiled.train(fresh(op, arguments))
        assert_close(ours, op.train(fresh(op, arguments)))


def test_opcheck_of_every_operator():
    calls = {}

    class Recorder(TorchDispatchMode):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            if op.namespace == "attentiongrid":
                calls.setdefault(op, torch.utils._pytree.tree_map_only(torch.Tensor, copy, args))
            return op(*args, **kwargs or {})

    def copy(x):
        return x.detach().clone()

    with Recorder():
        for op in OPS:
            op.train(op.draw())
    assert len(calls) > 25
    for operator, arguments in calls.items():
        torch.library.opcheck(operator, arguments, test_utils=("test_schema", "test_faketensor"))


def test_several_python_threads_at_once(device):
    calls = [(op, op.draw(device, N=70, M=72)) for op in OPS]

    def train(call):
        op, arguments = call
        return op.train(fresh(op, arguments))

    with ThreadPoolExecutor(3) as pool:
        assert_alike(list(pool.map(train, calls)), list(map(train, calls)), device)


def test_ten_thousand_calls_leak_nothing():
    """Python's memory, and references to the arguments. The C++ tests count the heap."""
    calls = [(op, op.draw(N=2, M=4)) for op in OPS]
    arguments = [x for _, given in calls for x in given.values() if torch.is_tensor(x)]

    def run(count):
        for index in range(count):
            op, given = calls[index % len(calls)]
            if index // len(calls) % 2 == 0:
                op.train(given)
                continue
            first = op.tensors[0]
            with pytest.raises(ValueError, match="complex64"):
                op(**given | {first: given[first].to(torch.complex64)})
        gc.collect()
        sys._clear_type_cache()  # It holds a few thousand names.
        return sys.getallocatedblocks(), list(map(sys.getrefcount, arguments))

    (blocks_before, uses_before), (blocks, uses) = run(4 * len(calls)), run(10_000)
    assert uses == uses_before
    assert blocks - blocks_before < 10_000 / len(calls) / 2  # One op's calls of one kind.
