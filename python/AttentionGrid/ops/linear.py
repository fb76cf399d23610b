"""Linear attention, and the short convolution that its layers apply first."""

from typing import Literal, TypedDict, Unpack, overload

from torch import Tensor

from ..checks import is_silu
from .checks import require_flags
from .operator import Operator

_linear = Operator("linear_attention", lowered=("q", "k", "v")).called(
    "linear_attention", channel_decay="decay"
)
_convolution = Operator("causal_conv1d", lowered=("x", "state"))


class _Sequences(TypedDict, total=False):
    state: Tensor | None
    key_mask: Tensor | None
    offsets: Tensor | None


class _LinearOptions(_Sequences, total=False):
    decay: Tensor | None
    beta: Tensor | None
    scale: float | None
    normalize_qk: bool


class _ConvolutionOptions(_Sequences, total=False):
    activation: str | None


@overload
def linear_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    return_state: Literal[False] = False,
    **options: Unpack[_LinearOptions],
) -> Tensor: ...
@overload
def linear_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    return_state: Literal[True],
    **options: Unpack[_LinearOptions],
) -> tuple[Tensor, Tensor]: ...
def linear_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    decay: Tensor | None = None,
    beta: Tensor | None = None,
    scale: float | None = None,
    normalize_qk: bool = False,
    state: Tensor | None = None,
    return_state: bool = False,
    key_mask: Tensor | None = None,
    offsets: Tensor | None = None,
) -> Tensor | tuple[Tensor, Tensor]:
    """The recurrence of Gated DeltaNet, KDA, GLA, RetNet and Mamba-2.

    Each head has a state S [D, Dv], and for each token in turn:

        S = diag(exp(decay)) S
        S = S + k vᵀ                    without beta
        S = S + k beta (v - Sᵀk)ᵀ       with beta: the delta rule
        out = scale Sᵀq

    Args:
        q, k: [B, Hqk, N, D]; head h reads those of head h // (H / Hqk).
        v: [B, H, N, Dv].
        decay: a logarithm, from 0 down to -inf. [B, H, N], or [B, H, N, D] for each key channel.
        beta: [B, H, N], from 0 to 2.
        scale: 1 / sqrt(D) by default.
        normalize_qk: first divides q and k by sqrt(sum of their squares + 1e-6).
        state: [sequences, H, D, Dv], S before the first token, or else 0. It is left as it is.
        return_state: also returns S after the last token, in float32, or float64 for such inputs.
        key_mask: boolean [B, N]. A token that is False leaves S as it is, and gives 0.
        offsets: integers [S + 1] that cut each row into S sequences, with a state each. A token
            outside them gives 0.

    Returns:
        The output [B, H, N, Dv], in the memory order of v, or the pair (output, state).

    Example:
        >>> q, k, v = torch.randn(3, 1, 4, 100, 32)
        >>> decay, beta = -torch.rand(1, 4, 100), torch.rand(1, 4, 100)
        >>> linear_attention(q, k, v, decay=decay, beta=beta, normalize_qk=True).shape
        torch.Size([1, 4, 100, 32])
    """
    if return_state is not False:
        require_flags("linear_attention", return_state=return_state)
    by_channel = getattr(decay, "ndim", 0) == 4
    arguments = _linear.bind(
        q=q,
        k=k,
        v=v,
        decay=None if by_channel else decay,
        channel_decay=decay if by_channel else None,
        beta=beta,
        state=state,
        key_mask=key_mask,
        offsets=offsets,
        scale=scale,
        normalize_qk=normalize_qk,
    )
    results = _linear.call(arguments, 2 if return_state else 1)
    return (results[0], results[1]) if return_state else results[0]


@overload
def causal_conv1d(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    return_state: Literal[False] = False,
    **options: Unpack[_ConvolutionOptions],
) -> Tensor: ...
@overload
def causal_conv1d(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    return_state: Literal[True],
    **options: Unpack[_ConvolutionOptions],
) -> tuple[Tensor, Tensor]: ...
def causal_conv1d(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    activation: str | None = None,
    state: Tensor | None = None,
    return_state: bool = False,
    key_mask: Tensor | None = None,
    offsets: Tensor | None = None,
) -> Tensor | tuple[Tensor, Tensor]:
    """A convolution of each channel over the current token and the W - 1 before it.

    Args:
        x: [B, N, C].
        weight: [C, W], with W up to 16. The last tap is on the current token.
        bias: [C].
        activation: None or "silu".
        state: [sequences, W - 1, C] in the dtype of x: the tokens before the first, or else 0.
        return_state: also returns the last W - 1 tokens, as the next call's `state`.
        key_mask: boolean [B, N]. A token that is False is passed over, and gives 0.
        offsets: as for `linear_attention`.

    Example:
        >>> causal_conv1d(torch.ones(1, 3, 1), torch.tensor([[10.0, 1.0]])).flatten()
        tensor([ 1., 11., 11.])
    """
    if return_state is not False:
        require_flags("causal_conv1d", return_state=return_state)
    arguments = _convolution.bind(
        x=x,
        weight=weight,
        bias=bias,
        state=state,
        key_mask=key_mask,
        offsets=offsets,
        silu=is_silu("causal_conv1d", activation),
    )
    results = _convolution.call(arguments, 2 if return_state else 1)
    return (results[0], results[1]) if return_state else results[0]
