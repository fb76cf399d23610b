"""From the arguments of any of flash-linear-attention's functions to one `linear_attention`."""

from typing import Any, NoReturn

import torch
from torch import Tensor
from torch.nn.functional import softplus

from ...ops.checks import require_optional_tensors, require_tensors
from ...ops.linear import linear_attention
from ...ops.tensors import accumulator_dtype

Result = tuple[Tensor, Tensor | None]

# These choose how the same results are computed, or repeat what `cu_seqlens` says.
_TUNING = {"chunk_size", "chunk_indices", "cu_seqlens_cpu", "disable_recompute", "safe_gate"}
_TUNING |= {"use_graph", "max_num_seqs"}
_LACKING = ("gv", "cp_context", "return_intermediate_states", "head_first")
_TENSORS = ("g", "gk", "g_gamma", "beta", "A_log", "dt_bias", "initial_state", "cu_seqlens")


class Call:
    """The arguments of one call, by name. Those that the function lacks are None.

    Args:
        given: its `locals()`.
        keywords: those that it takes through `**kwargs`.
    """

    def __init__(self, name: str, given: dict[str, Any], keywords: tuple[str, ...] = ()) -> None:
        extra = given.get("kwargs", {})
        for key in extra.keys() - _TUNING - {*keywords, "transpose_state_layout", "head_first"}:
            raise TypeError(f"{name}: got an unexpected keyword argument {key!r}")
        self.name, self.given = name, given | extra
        for key in _LACKING:
            if self[key] is not None and self[key] is not False:
                raise NotImplementedError(f"{name}: {key} is not supported")
        require_tensors(name, **{key: self[key] for key in "qkv"})
        require_optional_tensors(name, **{key: self[key] for key in _TENSORS})
        for key in "qkv":
            if self[key].ndim != 4:
                self.refuse(f"{key} must have shape [B, T, H, D], got {list(self[key].shape)}")
        self.wide = accumulator_dtype(self["q"].dtype)

    def __getitem__(self, key: str) -> Any:
        return self.given.get(key)

    def refuse(self, reason: str) -> NoReturn:
        raise ValueError(f"{self.name}: {reason}")

    def gate(self, key: str, per_channel: bool = False) -> Tensor | None:
        """[B, T, HV] or [B, T, HV, K], in the accumulator dtype."""
        x, shape = self[key], self["v"].shape[:3] + self["k"].shape[3:] * per_channel
        if x is not None and x.shape != shape:
            self.refuse(f"{key} must have shape {list(shape)}, got {list(x.shape)}")
        return None if x is None else x.to(self.wide)

    def by_head(self, key: str, *shape: int) -> Tensor:
        if self[key].numel() != torch.Size(shape).numel():
            self.refuse(f"{key} must have shape {list(shape)}, got {list(self[key].shape)}")
        return self[key].to(self.wide).reshape(shape)

    def decay(self, per_channel: bool) -> Tensor | None:
        """From g, which is raw under `use_gate_in_kernel`."""
        g = self.gate("g", per_channel)
        if not self["use_gate_in_kernel"]:
            for key in ("A_log", "dt_bias"):
                if self[key] is not None:
                    self.refuse(f"{key} needs use_gate_in_kernel=True")
            return g
        if g is None:
            self.refuse("use_gate_in_kernel=True needs g")
        if self["dt_bias"] is not None:
            g = g + self.by_head("dt_bias", *g.shape[2:])
        ones = (1,) * per_channel
        rate = 1 if self["A_log"] is None else self.by_head("A_log", g.shape[2], *ones).exp()
        if self["lower_bound"] is None:
            return -rate * softplus(g)
        return self["lower_bound"] * (rate * g).sigmoid()

    def beta(self) -> Tensor:
        beta = self.gate("beta")
        if beta is None:
            beta = self["v"].new_ones(self["v"].shape[:3], dtype=self.wide)
        if self["use_beta_sigmoid_in_kernel"]:
            return 2 * beta.sigmoid() if self["allow_neg_eigval"] else beta.sigmoid()
        if self["allow_neg_eigval"]:
            self.refuse("allow_neg_eigval=True needs use_beta_sigmoid_in_kernel=True")
        return beta

    def run(self, decay: Tensor | None, beta: Tensor | None = None) -> Result:
        if self["cu_seqlens"] is not None and len(self["q"]) != 1:
            self.refuse(f"cu_seqlens needs a batch of 1, got {len(self['q'])}")
        v_first = self["state_v_first"] or self["transpose_state_layout"]
        state, keeps = self["initial_state"], bool(self["output_final_state"])
        options: Any = {
            "decay": None if decay is None else decay.transpose(1, 2),
            "beta": None if beta is None else beta.transpose(1, 2),
            "scale": self["scale"],
            "normalize_qk": bool(self["use_qk_l2norm_in_kernel"]),
            "state": state.mT if v_first and state is not None else state,
            "offsets": self["cu_seqlens"],
        }
        q, k, v = (self[key].transpose(1, 2) for key in "qkv")
        if not keeps:
            return linear_attention(q, k, v, **options).transpose(1, 2), None
        out, state = linear_attention(q, k, v, return_state=True, **options)
        return out.transpose(1, 2), state.mT if v_first else state
