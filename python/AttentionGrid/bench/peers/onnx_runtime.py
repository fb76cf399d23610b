"""ONNX Runtime's fused operators on the CPU, on bound buffers in the layouts that it prefers."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ..case import BF16, Case
from ..compare import Peer
from ..timing import InTurns
from ..workload import Step, Workload

# An operator's inputs in its order, and its outputs after the first, which is like the first input.
Operands = tuple[list[Tensor], list[Tensor]]
ABSENT = torch.empty(0)  # An optional input that is left out.

INT8_SCALE = 4.5 / 127  # For normal numbers.


def serves(case: Case) -> bool:
    """It has no gradients, no bf16 and no strides, and torch.compile cannot call it."""
    dense = case.layout in ("contiguous", "token-major") and case.device == "cpu"
    return case.dtype is not BF16 and dense and not (case.train or case.compiled)


def decodes(case: Case) -> bool:
    """Whether GroupQueryAttention takes this step over a cache."""
    shape = case.shape
    in_place = case.layout == "contiguous" and shape.head_dim % 8 == 0
    return serves(case) and in_place and (shape.queries == 1 or shape.batch == 1)


def _session(op: str, operands: Operands, attributes: dict[str, Any]) -> Any:
    """A session for a model of one operator, whose operands are like these tensors."""
    try:
        import onnxruntime
        from onnx import helper
    except ImportError as error:
        raise ImportError(f"{error}; the `bench` extra installs it") from error

    def describe(side: str, tensors: list[Tensor]) -> list[Any]:
        kinds = [(helper.np_dtype_to_tensor_dtype(x.numpy().dtype), x.shape) for x in tensors]
        names = ["" if x is ABSENT else f"{side}{i}" for i, x in enumerate(tensors)]
        return [helper.make_tensor_value_info(a, *b) for a, b in zip(names, kinds, strict=True)]

    sides = describe("x", operands[0]), describe("y", operands[1])
    names = ([x.name for x in side] for side in sides)
    node = helper.make_node(op, *names, domain="com.microsoft", **attributes)
    model = helper.make_model(
        helper.make_graph([node], op, [x for x in sides[0] if x.name], sides[1]),
        opset_imports=[helper.make_opsetid("", 21), helper.make_opsetid("com.microsoft", 1)],
        ir_version=10,
    )
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    options.log_severity_level = 4
    # Its threads spin within a run, but not on into the next contender's turn.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    providers = ["CPUExecutionProvider"]
    return onnxruntime.InferenceSession(model.SerializeToString(), options, providers)


def _peer(
    op: str, works: list[Workload], operands_of: Callable[..., Operands], **attributes: Any
) -> Peer:
    """Its calls go round the workloads. `operands_of` takes the inputs of one."""

    def bound(session: Any, operands: Operands) -> Step:
        binding = session.io_binding()
        binders = binding.bind_input, binding.bind_output
        for side, bind, xs in zip("xy", binders, operands, strict=True):
            for i, x in enumerate(xs):
                if x is not ABSENT:
                    bind(f"{side}{i}", "cpu", 0, x.numpy().dtype, tuple(x.shape), x.data_ptr())
        out = operands[1][0].unflatten(2, (works[0].case.shape.heads, -1)).transpose(1, 2)

        def step(keep_alive: object = operands) -> tuple[Tensor]:
            session.run_with_iobinding(binding)
            return (out,)

        return step

    def build() -> Step:
        given = (operands_of(*work.inputs) for work in works)
        whole = [(inputs, [torch.empty_like(inputs[0]), *others]) for inputs, others in given]
        session = _session(op, whole[0], attributes)
        steps = [bound(session, operands) for operands in whole]
        return InTurns(steps) if steps[1:] else steps[0]

    return Peer("onnx", build, own_threads=True)


def _token_major(x: Tensor) -> Tensor:
    """[B, H, N, D] as a new [B, N, H * D]."""
    return x.transpose(1, 2).clone(memory_format=torch.contiguous_format).flatten(2)


def multi_head_attention(work: Workload, causal: bool) -> Peer:
    def operands(q: Tensor, *kv: Tensor) -> Operands:
        return [_token_major(q), *(x if x.is_contiguous() else _token_major(x) for x in kv)], []

    attributes = {"num_heads": work.case.shape.heads, "unidirectional": int(causal)}
    return _peer("MultiHeadAttention", [work], operands, **attributes)


def group_query_attention(caches: list[Workload]) -> Peer:
    """One decoding step in place: it writes the last keys and values over themselves."""
    shape = caches[0].case.shape
    (batch, kv_heads, length, _), (_, heads, new, _) = shape.kv, shape.q

    def operands(q: Tensor, k: Tensor, v: Tensor) -> Operands:
        rows = [_token_major(x[:, :, -new:]) for x in (q, k, v)]
        last_positions, total = torch.full((batch,), length - 1), torch.tensor([length])
        if k.dtype is not torch.int8:
            return [*rows, k, v, last_positions.int(), total.int()], [k, v]
        rows[1:], scales = [x * INT8_SCALE for x in rows[1:]], [torch.tensor([INT8_SCALE])] * 2
        return [*rows, k, v, last_positions.int(), total.int(), *[ABSENT] * 5, *scales], [k, v]

    attributes: dict[str, Any] = {"num_heads": heads, "kv_num_heads": kv_heads}
    if caches[0].inputs[1].dtype is torch.int8:
        attributes |= dict.fromkeys(("k_quant_type", "v_quant_type"), "PER_TENSOR")
        attributes["kv_cache_bit_width"] = 8
    return _peer("GroupQueryAttention", caches, operands, **attributes)


def in_int8(work: Workload) -> Workload:
    """With fp32 queries, and one scale for the whole cache."""
    q, *cache = (x.float() for x in work.inputs)
    return work.on(q, *((x / INT8_SCALE).round().clamp(-127, 127).to(torch.int8) for x in cache))


def linear_attention(work: Workload, state: Tensor | None) -> Peer:
    """Of q, k, v, decay and perhaps beta. Without beta the scale is 1, as in Mamba-2."""
    batch, heads, _, head_dim = work.case.shape.q

    def operands(*inputs: Tensor) -> Operands:
        q, k, v, *gates = (_token_major(x).to(work.case.dtype) for x in inputs)
        past = v.new_zeros(batch, heads, head_dim, head_dim) if state is None else state.to(v)
        return [q, k, v, past, *gates], [torch.empty_like(past)]

    rule = {} if len(work.inputs) == 5 else {"update_rule": "gated", "scale": 1.0}
    return _peer("LinearAttention", [work], operands, q_num_heads=heads, kv_num_heads=heads, **rule)
