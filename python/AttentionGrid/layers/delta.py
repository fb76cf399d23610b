"""Gated DeltaNet (Yang et al., arXiv 2412.06464)."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import pad, silu, softplus

from ..checks import check_count, check_divides, check_switch
from ..ops.internals import is_observed
from ..ops.linear import causal_conv1d, linear_attention
from ..ops.tensors import accumulator_dtype
from ..patterns import Pattern
from .cache import Cache, LinearState
from .checks import refusal
from .mixer import TokenMixer
from .packing import check_offsets, find_documents, only_packs
from .padding import without_padding

_MOST_TAPS = 16


class GatedDeltaNet(TokenMixer):
    """Linear attention with the gated delta rule, which is always causal.

    The queries, keys and values go through a short convolution and SiLU, and queries and keys are
    normalised. Each head's output is RMS-normalised and gated before the last projection. Time is
    linear in the length, and the cache never grows.

    Args:
        d_model: The width `C` of a token.
        num_heads: The number `H` of heads.
        head_dim: The width of a query, key and value, which is `C / H` by default.
        conv_size: The number of taps in the convolution, at most 16.
        per_channel_decay: Whether each key channel has its own decay, as in KDA.
        causal: It must be True. A stack passes it to every mechanism.

    Examples:
        >>> layer = ag.GatedDeltaNet(16, 2)
        >>> cache = layer.new_cache()
        >>> prompt = layer(torch.randn(2, 10, 16), cache=cache)
        >>> layer(torch.randn(2, 1, 16), cache=cache).shape
        torch.Size([2, 1, 16])
    """

    causal = True
    is_recurrent = True
    _cache_kind = LinearState
    _shown = ("num_heads", "head_dim")

    def __init__(
        self,
        d_model: int,
        num_heads: int,
        *,
        head_dim: int | None = None,
        conv_size: int = 4,
        per_channel_decay: bool = False,
        causal: bool = True,
    ) -> None:
        super().__init__()
        if not check_switch(self, "causal", causal):
            raise ValueError("GatedDeltaNet: causal is False; expected True, as in a Decoder")
        if check_count(self, "conv_size", conv_size) > _MOST_TAPS:
            raise refusal(self, "conv_size", conv_size, f"at most {_MOST_TAPS}")
        if head_dim is None:
            head_dim = check_divides(self, "num_heads", num_heads, "d_model", d_model)
        self.d_model = check_count(self, "d_model", d_model)
        self.num_heads = check_count(self, "num_heads", num_heads)
        self.head_dim = check_count(self, "head_dim", head_dim)
        self.per_channel_decay = check_switch(self, "per_channel_decay", per_channel_decay)
        width = num_heads * head_dim
        decays = width if per_channel_decay else num_heads

        self.qkv_proj = nn.Linear(d_model, 3 * width, bias=False)
        self.conv_weight = nn.Parameter(
            (2 * torch.rand(3 * width, conv_size) - 1) * conv_size**-0.5
        )
        self.beta_proj = nn.Linear(d_model, num_heads, bias=False)
        self.decay_proj: nn.Module
        if per_channel_decay:  # Of low rank, or it would be as large as a projection of q.
            pair = nn.Linear(d_model, head_dim, False), nn.Linear(head_dim, width, False)
            self.decay_proj = nn.Sequential(*pair)
        else:
            self.decay_proj = nn.Linear(d_model, num_heads, bias=False)
        # The heads, or each head's channels, start with memories of 10,000 tokens down to one. What
        # no head remembers gives no gradient, so random rates can leave a layer unable to learn it.
        rates = torch.logspace(-4, 0, head_dim if per_channel_decay else num_heads)
        self.A_log = nn.Parameter(torch.zeros(num_heads))
        self.dt_bias = nn.Parameter(rates.expm1().log().repeat(decays // len(rates)))
        self.gate_proj = nn.Linear(d_model, width, bias=False)
        self.norm = nn.RMSNorm(head_dim, eps=1e-6)
        self.out_proj = nn.Linear(width, d_model, bias=False)

    def new_cache(self, capacity: int | None = None) -> LinearState:
        return LinearState(capacity=capacity)

    def _mix(self, x: Tensor, mask: Tensor | None, cache: Any, **per_token: Any) -> Tensor:
        x = without_padding(x, mask)
        sequences = {"key_mask": mask, "offsets": per_token.get("offsets")}
        keeps, recent, state = cache is not None, None, None
        if keeps:
            cache.check_room(*x.shape[:2])
            recent, state = cache.recent, cache.state
        options: Any = sequences | {"return_state": keeps}

        qkv = causal_conv1d(
            self.qkv_proj(x), self.conv_weight, activation="silu", state=recent, **options
        )
        qkv, recent = qkv if keeps else (qkv, None)
        q, k, v = (y.transpose(1, 2) for y in qkv.unflatten(2, (3, self.num_heads, -1)).unbind(2))
        decay, beta = self._gates(x)
        out = linear_attention(
            q, k, v, decay=decay, beta=beta, normalize_qk=True, state=state, **options
        )
        if keeps:
            out, cache.state = out
            cache.recent = recent
            cache.advance(len(x), x.shape[1], mask, x.device)

        normal = self.norm(out.transpose(1, 2).to(self.norm.weight.dtype)).flatten(2)
        return without_padding(self.out_proj(normal * silu(self.gate_proj(x))), mask)

    def _gates(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """The `decay` and `beta` of `linear_attention`, which need more than 16 bits."""
        wide = accumulator_dtype(x.dtype)
        raw = (self.decay_proj(x).to(wide) + self.dt_bias).unflatten(2, (self.num_heads, -1))
        # In a compiled graph, the gradient of softplus must have the layout of its input.
        steps = softplus(raw.transpose(1, 2).contiguous())
        decay = -self.A_log.to(wide).exp()[:, None, None] * steps
        beta = self.beta_proj(x).to(wide).sigmoid().mT
        return decay if self.per_channel_decay else decay[..., 0], beta

    def _mix_padded(self, x: Tensor, mask: Any, cache: Cache | None, **per_token: Tensor) -> Tensor:
        """The kernels pass over padding wherever it lies."""
        return self._mix(x, mask, cache, **per_token)

    def _mix_within(
        self, pattern: Pattern, x: Tensor, mask: Tensor | None, **per_token: Tensor
    ) -> Tensor:
        """`packed` documents stay where they lie: the rows become one, which the kernels cut."""
        documents = find_documents(self, pattern, mask, x) if only_packs(pattern) else None
        if documents is None or documents.offsets is None:
            return super()._mix_within(pattern, x, mask, **per_token)
        batch, length, _ = x.shape
        if x.is_cpu and not is_observed():  # Elsewhere that would wait, or break the graph.
            check_offsets(self, documents.offsets, length)
        rows = torch.arange(batch, device=x.device)[:, None] * length
        offsets = pad((documents.offsets + rows).flatten(), (1, 0))
        row, row_mask = x.flatten(0, 1)[None], documents.mask.flatten()[None]
        return self._mix(row, row_mask, None, offsets=offsets).view(x.shape)
