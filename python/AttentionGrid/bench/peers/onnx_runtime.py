"""ONNX Runtime's fused attention on the CPU, on bound buffers in the layouts that it prefers."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor

from ..case import BF16, Case
from ..compare import Peer
from ..workload import Step, Workload

Tensors = Mapping[str, Tensor]


def serves(case: Case) -> bool:
    """It has no gradients, no bf16 and no strides, and torch.compile cannot call it."""
    dense = case.layout in ("contiguous", "token-major")
    return case.dtype is not BF16 and dense and not (case.train or case.compiled)


def decodes(case: Case) -> bool:
    """Whether GroupQueryAttention takes this step over a cache."""
    shape = case.shape
    in_place = case.layout == "contiguous" and shape.head_dim % 8 == 0
    return serves(case) and in_place and (shape.queries == 1 or shape.batch == 1)


def _session(op: str, inputs: Tensors, outputs: Tensors, **attributes: float | str) -> Any:
    """A session for a model of one operator, whose operands are like these tensors."""
    try:
        import onnxruntime
        from onnx import helper
    except ImportError as error:
        raise ImportError(f"{error}; the `bench` extra installs it") from error

    def describe(tensors: Tensors) -> list[Any]:
        return [
            helper.make_tensor_value_info(
                name, helper.np_dtype_to_tensor_dtype(tensor.numpy().dtype), tensor.shape
            )
            for name, tensor in tensors.items()
        ]

    node = helper.make_node(op, list(inputs), list(outputs), None, None, "com.microsoft")
    node.attribute.extend(helper.make_attribute(*item) for item in attributes.items())
    model = helper.make_model(
        helper.make_graph([node], op, describe(inputs), describe(outputs)),
        opset_imports=[helper.make_opsetid("", 21), helper.make_opsetid("com.microsoft", 1)],
        ir_version=10,
    )
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    options.log_severity_level = 4
    # Its threads spin within a run, but not on into the next contender's turn.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    return onnxruntime.InferenceSession(
        model.SerializeToString(), options, providers=["CPUExecutionProvider"]
    )


def _bind(session: Any, inputs: Tensors, outputs: Tensors, heads: int) -> Step:
    binding = session.io_binding()
    for bind, tensors in ((binding.bind_input, inputs), (binding.bind_output, outputs)):
        for name, tensor in tensors.items():
            bind(name, "cpu", 0, tensor.numpy().dtype, tuple(tensor.shape), tensor.data_ptr())
    out = outputs["output"].unflatten(2, (heads, -1)).transpose(1, 2)

    def step(keep_alive: object = (inputs, outputs)) -> tuple[Tensor, ...]:
        session.run_with_iobinding(binding)
        return (out,)

    return step


def _token_major(tensor: Tensor) -> Tensor:
    """[B, H, N, D] as a new [B, N, H * D]."""
    return tensor.transpose(1, 2).clone(memory_format=torch.contiguous_format).flatten(2)


def multi_head_attention(work: Workload, causal: bool) -> Peer:
    def build() -> Step:
        heads, (q, *kv) = work.case.shape.heads, work.inputs
        k, v = (x if x.is_contiguous() else _token_major(x) for x in kv)
        inputs = {"query": _token_major(q), "key": k, "value": v}
        outputs = {"output": torch.empty_like(inputs["query"])}
        session = _session(
            "MultiHeadAttention", inputs, outputs, num_heads=heads, unidirectional=int(causal)
        )
        return _bind(session, inputs, outputs, heads)

    return Peer("onnx", build, own_threads=True)


def group_query_attention(caches: list[Workload], rotate: Callable[[list[Step]], Step]) -> Peer:
    """One decoding step in place: it writes the last keys and values over themselves."""
    shape = caches[0].case.shape
    (batch, kv_heads, length, _), (_, heads, new, _) = shape.kv, shape.q

    def operands(work: Workload) -> tuple[Tensors, Tensors]:
        q, k, v = work.inputs
        inputs = {
            "query": _token_major(q),
            "key": _token_major(k[:, :, -new:]),
            "value": _token_major(v[:, :, -new:]),
            "past_key": k,
            "past_value": v,
            "last_positions": torch.full((batch,), length - 1, dtype=torch.int32),
            "total_length": torch.tensor([length], dtype=torch.int32),
        }
        output = torch.empty_like(inputs["query"])
        return inputs, {"output": output, "present_key": k, "present_value": v}

    def build() -> Step:
        session = _session(
            "GroupQueryAttention", *operands(caches[0]), num_heads=heads, kv_num_heads=kv_heads
        )
        return rotate([_bind(session, *operands(work), heads) for work in caches])

    return Peer("onnx", build, own_threads=True)


def linear_attention(work: Workload, state: Tensor | None) -> Peer:
    """Of q, k, v, decay and perhaps beta. Without beta the scale is 1, as in Mamba-2."""

    def build() -> Step:
        batch, heads, _, head_dim = work.case.shape.q
        q, k, v, *gates = map(_token_major, work.inputs)
        past = torch.zeros(batch, heads, head_dim, head_dim) if state is None else state
        inputs = {"query": q, "key": k, "value": v, "past_state": past}
        inputs |= zip(("decay", "beta"), gates, strict=False)
        inputs = {name: x.to(v.dtype) for name, x in inputs.items()}
        outputs = {"output": torch.empty_like(v), "present_state": torch.empty_like(past).to(v)}
        rule: Any = {} if "beta" in inputs else {"update_rule": "gated", "scale": 1.0}
        counts = {"q_num_heads": heads, "kv_num_heads": heads}
        session = _session("LinearAttention", inputs, outputs, **counts, **rule)
        return _bind(session, inputs, outputs, heads)

    return Peer("onnx", build, own_threads=True)
