from functools import partial
from unittest.mock import Mock

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.profiler import profile
from torch.utils.checkpoint import checkpoint

from AttentionGrid import linear_cross_entropy, reference
from AttentionGrid.ops import chunked_head
from AttentionGrid.reference import DTYPES, assert_matches, dtype_name, relative_error

REDUCTIONS = ["mean", "sum", "none"]


def head(device, rows=(3, 37), classes=203, width=16, dtype=torch.float32, ignored=0.2):
    """The three inputs that have gradients, and the targets."""
    randn = partial(torch.randn, device=device)
    inputs = {
        "hidden": randn(*rows, width),
        "weight": randn(classes, width) * 2 / max(width, 1) ** 0.5,
        "bias": randn(classes),
    }
    targets = torch.randint(classes, rows, device=device)
    targets = targets.masked_fill(torch.rand(rows, device=device) < ignored, -100)
    return {name: x.to(dtype).requires_grad_() for name, x in inputs.items()}, targets


def step(function, inputs, targets, scale=1.0, **options):
    loss = function(targets=targets, **inputs, **options)
    leaves = [x for x in inputs.values() if x.requires_grad]
    return loss.detach(), *torch.autograd.grad(loss, leaves, torch.full_like(loss, scale))


def assert_matches_formula(inputs, targets, **options):
    options |= {"targets": targets}
    assert_matches(
        partial(linear_cross_entropy, **options),
        partial(reference.linear_cross_entropy, **options),
        **inputs,
    )


def in_float64(inputs):
    return {name: x.detach().double().requires_grad_() for name, x in inputs.items()}


@pytest.fixture(autouse=True)
def small_pieces(monkeypatch):
    """Small inputs then have several chunks and several slabs."""
    for sizes, size in (("_AMPLE_ROWS", 32), ("_AMPLE_LOGITS", 1), ("_SLAB_WEIGHTS", 1024)):
        monkeypatch.setattr(chunked_head, sizes, {"cpu": size, "cuda": size})


@pytest.mark.parametrize("reduction", REDUCTIONS)
@pytest.mark.parametrize("dtype", [*DTYPES, torch.float64], ids=dtype_name)
def test_matches_the_formula(backend, poisoned, dtype, reduction):
    if backend.type == "cuda" and dtype is torch.float64:
        pytest.skip("CUDA has no float64 kernels")
    assert_matches_formula(*head(backend, dtype=dtype), reduction=reduction)


@settings(max_examples=40)
@given(
    rows=st.lists(st.integers(0, 9), max_size=3),
    classes=st.integers(1, 300),
    width=st.integers(0, 20),
    ignored=st.sampled_from([0, 0.5, 1]),
    reduction=st.sampled_from(REDUCTIONS),
    has_bias=st.booleans(),
    stepped=st.booleans(),
)
def test_any_shape_and_layout(
    device, poisoned, rows, classes, width, ignored, reduction, has_bias, stepped
):
    inputs, targets = head(device, tuple(rows), classes, width, ignored=ignored)
    if not has_bias:
        del inputs["bias"]
    if stepped:
        inputs = {name: torch.stack([x, x], -1)[..., 0] for name, x in inputs.items()}
        targets = torch.stack([targets, targets], -1).int()[..., 0]
    assert_matches_formula(inputs, targets, reduction=reduction)


def test_a_class_can_be_the_ignored_one(device):
    assert_matches_formula(*head(device, classes=3, ignored=0), ignore_index=1)


def test_each_row_has_its_own_upstream_gradient(device):
    hidden = torch.zeros(3, 4, device=device, requires_grad=True)
    targets = torch.tensor([-100, 1, 2], device=device)
    losses = linear_cross_entropy(hidden, torch.eye(4, device=device), targets, reduction="none")
    losses.backward(torch.arange(3.0, device=device))
    assert hidden.grad.tolist() == [[0] * 4, [0.25, -0.75, 0.25, 0.25], [0.5, 0.5, -1.5, 0.5]]


def test_only_the_target_is_finite(device):
    inputs, targets = head(device, (2,), 100_000, 4)
    inputs["bias"].detach().fill_(-torch.inf)[7] = 0
    assert not any(x.any() for x in step(linear_cross_entropy, inputs, targets.fill_(7)))


@pytest.mark.parametrize("reduction", REDUCTIONS)
def test_ignored_rows_may_hold_nan(device, reduction):
    inputs, targets = head(device)
    expected = step(linear_cross_entropy, inputs, targets, reduction=reduction)
    inputs["hidden"].detach()[targets == -100] = torch.nan
    got = step(linear_cross_entropy, inputs, targets, reduction=reduction)
    torch.testing.assert_close(got, expected, rtol=0, atol=0)


@pytest.mark.parametrize("reduction", ["mean", "none"])
@pytest.mark.parametrize("learned", ["hidden", "weight", "bias"])
def test_one_input_needs_a_gradient(device, poisoned, learned, reduction):
    inputs, targets = head(device)
    for name, x in inputs.items():
        x.requires_grad_(name == learned)
    got, expected = (
        step(f, inputs, targets, reduction=reduction)
        for f in (linear_cross_entropy, reference.linear_cross_entropy)
    )
    torch.testing.assert_close(got, expected)


def test_a_retained_graph_and_a_loss_changed_in_place(device):
    inputs, targets = head(device)
    loss = linear_cross_entropy(targets=targets, **inputs)
    loss /= 4
    loss.backward(retain_graph=True)
    inputs["weight"].grad.mul_(3)
    loss.backward()
    torch.testing.assert_close(
        inputs["weight"].grad, step(reference.linear_cross_entropy, inputs, targets)[2]
    )


@pytest.mark.parametrize("dtype", DTYPES[1:], ids=dtype_name)
def test_autocast(device, dtype):
    inputs, targets = head(device)
    exact = step(reference.linear_cross_entropy, in_float64(inputs), targets)
    inputs["hidden"] = inputs["hidden"].to(dtype)
    with torch.autocast(device.type, dtype):
        got = step(linear_cross_entropy, inputs, targets)
    assert [x.dtype for x in got] == [torch.float32, dtype, torch.float32, torch.float32]
    assert max(map(relative_error, got, exact)) < 2 * torch.finfo(dtype).eps


@pytest.mark.parametrize("native", [False, True])
def test_many_chunks_add_no_rounding_to_16_bit_gradients(device, monkeypatch, native):
    monkeypatch.setattr(chunked_head, "_MULTIPLIES_BFLOAT16", native)
    inputs, targets = head(device, (8192,), 24, dtype=torch.bfloat16)
    got, exact = (
        step(linear_cross_entropy, inputs, targets),
        step(reference.linear_cross_entropy, in_float64(inputs), targets),
    )
    assert max(map(relative_error, got, exact)) < torch.finfo(torch.bfloat16).eps / 2


@pytest.mark.parametrize("compiles", [False, True])
@pytest.mark.parametrize(("rows", "classes"), [(9, 203), (99, 24), (99, 203)])
def test_bfloat16_in_one_or_more_chunks_and_slabs(
    device, poisoned, monkeypatch, rows, classes, compiles
):
    monkeypatch.setattr(chunked_head, "_MULTIPLIES_BFLOAT16", True)
    inputs, targets = head(device, (rows,), classes, dtype=torch.bfloat16)
    loss = partial(torch.compile, backend="aot_eager") if compiles else lambda f: f
    got = step(loss(linear_cross_entropy), inputs, targets, 1.7)
    exact = step(reference.linear_cross_entropy, in_float64(inputs), targets, 1.7)
    assert max(map(relative_error, got, exact)) < 2 * torch.finfo(torch.bfloat16).eps


@pytest.mark.parametrize(("reduction", "scale"), [("mean", 2.0**16), ("none", 2.0**-20)])
def test_float16_products_keep_small_probabilities(device, monkeypatch, reduction, scale):
    if device.type == "cpu":  # As on CUDA: float16 operands, and sums in float32.
        add = chunked_head._add_product
        monkeypatch.setattr(chunked_head, "product_dtype", lambda dtype, _: dtype)
        monkeypatch.setattr(
            chunked_head, "_add_product", lambda c, a, b, first: add(c, a.float(), b.float(), first)
        )
    inputs, targets = head(device, (256,), 64, 8, ignored=0)
    inputs["bias"].detach()[1:] = -16
    inputs["weight"].detach().mul_(0.1)
    with torch.autocast(device.type, torch.float16):
        got = step(linear_cross_entropy, inputs, targets.zero_(), scale, reduction=reduction)
    exact = step(
        reference.linear_cross_entropy, in_float64(inputs), targets, scale, reduction=reduction
    )
    assert max(map(relative_error, got, exact)) < 4 * torch.finfo(torch.float16).eps


def test_a_loss_scale_lifts_float16_gradients_before_they_are_rounded(device):
    inputs, targets = head(device, (512,), dtype=torch.float16)
    inputs["weight"].detach().mul_(2.0**-12)
    got = step(linear_cross_entropy, inputs, targets, 2.0**16)
    exact = step(reference.linear_cross_entropy, in_float64(inputs), targets, 2.0**16)
    assert max(map(relative_error, got, exact)) < torch.finfo(torch.float16).eps


@pytest.mark.parametrize("reduction", ["mean", "none"])
def test_compiles_into_one_graph(device, reduction):
    compiled = torch.compile(
        linear_cross_entropy, fullgraph=True, dynamic=True, backend="aot_eager"
    )
    for rows in ((2, 9), (3, 20)):
        inputs, targets = head(device, rows)
        got, expected = (
            step(f, inputs, targets, 3.0, reduction=reduction)
            for f in (compiled, reference.linear_cross_entropy)
        )
        torch.testing.assert_close(got, expected)


@pytest.mark.parametrize(("reduction", "early"), [("sum", [0, 1]), ("none", [])])
def test_opcheck(device, reduction, early):
    inputs, targets = head(device, (9,), 11)
    arguments = (
        *inputs.values(),
        targets,
        None,
        [],
        -100,
        0.0,
        None,
        reduction,
        torch.float32,
        early,
        1,
    )
    torch.library.opcheck(torch.ops.attentiongrid.linear_cross_entropy.default, arguments)


def test_gradients_per_sample_and_checkpointing(device):
    inputs, targets = head(device)
    arguments = (inputs["hidden"], inputs["weight"], targets)
    got, expected = (
        torch.func.vmap(torch.func.grad(f, (0, 1)), (0, None, 0))(*arguments)
        for f in (linear_cross_entropy, reference.linear_cross_entropy)
    )
    torch.testing.assert_close(got, expected)
    again = partial(checkpoint, linear_cross_entropy, use_reentrant=False)
    torch.testing.assert_close(
        step(again, inputs, targets, 3.0),
        step(reference.linear_cross_entropy, inputs, targets, 3.0),
    )


def test_the_weights_gradient_is_never_copied(device):
    inputs, targets = head(device)
    del inputs["bias"]
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(
        lambda x: saved.append(x.data_ptr()) or x.detach(), lambda x: x
    ):
        loss = linear_cross_entropy(targets=targets, **inputs)
    (3 * loss).backward()
    assert inputs["weight"].grad.data_ptr() in saved


@pytest.mark.parametrize("dtype", DTYPES, ids=dtype_name)
def test_the_cuda_products_are_valid_and_read_nothing_back(monkeypatch, dtype):
    """On tensors without data, so it needs no GPU and leaves the kernel out."""
    calls = []
    monkeypatch.setattr(chunked_head, "_native", Mock())
    monkeypatch.setattr(chunked_head, "_cross_entropy", lambda *x: calls.append(x))
    monkeypatch.setattr(chunked_head, "device_kind", lambda x: "cuda")
    monkeypatch.setattr(torch.Tensor, "is_cuda", True)
    inputs, targets = head("meta", (100,), dtype=dtype)
    tensors = (*(x.detach() for x in inputs.values()), targets, None)
    chunks = chunked_head.Head(tensors, (-100, 0.0, None), dtype, [0, 1, 2])
    losses = chunks.run(chunks.share())
    assert (losses.shape, losses.dtype) == ((100,), torch.float32)
    assert [(x.shape, x.dtype) for (x, *_), *_ in calls] == [((25, 203), dtype)] * 4


def test_no_tensor_holds_all_the_logits():
    inputs, targets = head("cpu", (256,), 1000)
    with profile(profile_memory=True) as seen:
        step(linear_cross_entropy, inputs, targets)
    largest = max(event.self_cpu_memory_usage for event in seen.events())
    assert inputs["weight"].nbytes <= largest <= 32 * 1000 * 4


@pytest.mark.parametrize("target", [-1, 203, 2**32])
def test_a_target_out_of_range(device, target):
    inputs, targets = head(device)
    targets[2, 30] = target
    if device.type == "cuda":
        assert linear_cross_entropy(targets=targets, **inputs).isnan()
        return
    with pytest.raises(ValueError, match=rf"targets must be between 0 and 202.*got {target}"):
        linear_cross_entropy(targets=targets, **inputs)


@pytest.mark.parametrize(
    ("name", "value", "message"),
    [
        ("hidden", torch.zeros(()), r"hidden must have shape \[..., C\]"),
        ("hidden", torch.zeros(3, 37, 16).long(), "hidden must be a float"),
        ("weight", torch.zeros(16, 203), r"weight must have shape .*C=16\], got \[16, 203\]"),
        ("weight", torch.zeros(203, 16).half(), "weight must be torch.float32"),
        ("weight", torch.zeros(203, 16, device="meta"), "weight must be on cpu"),
        ("bias", torch.zeros(1), r"bias must have shape \[V=203\]"),
        ("targets", torch.zeros(111).long(), r"targets must have shape \[3, 37\]"),
        ("targets", torch.zeros(3, 37), "targets must be int32 or int64"),
        ("targets", [1], "targets must be a tensor"),
        ("reduction", "average", "reduction must be one of"),
        ("ignore_index", None, "ignore_index must be a 64-bit integer"),
    ],
)
def test_errors_name_the_argument(name, value, message):
    inputs, targets = head("cpu")
    with pytest.raises((ValueError, TypeError), match=f"linear_cross_entropy: {message}"):
        linear_cross_entropy(**inputs | {"targets": targets, name: value})
