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
    """Computes the recurrence of Gated DeltaNet, KDA, GLA, RetNet and Mamba-2.

    Each head has a state S of shape `[D, Dv]`, and does this for each token in turn:

        S = diag(exp(decay)) S
        S = S + k vᵀ                    without beta
        S = S + k beta (v - Sᵀk)ᵀ       with beta: the delta rule
        out = scale Sᵀq

    The time is linear in N. q, k, v, `decay`, `beta` and `state` get gradients.

    Args:
        q: The queries, `[B, Hqk, N, D]`. Head h reads the queries and keys of head
            `h // (H / Hqk)`.
        k: The keys, `[B, Hqk, N, D]`.
        v: The values, `[B, H, N, Dv]`.
        decay: The logarithm of the forget gate, from 0 down to -inf. It is `[B, H, N]`, or
            `[B, H, N, D]` with a gate for each key channel.
        beta: The step size of the delta rule, `[B, H, N]`, from 0 to 2.
        scale: The factor of the output. The default is `1 / sqrt(D)`.
        normalize_qk: Whether to first divide each row of q and k by
            `sqrt(sum of its squares + 1e-6)`.
        state: S before the first token, `[sequences, H, D, Dv]`. The default is 0. It is not
            changed.
        return_state: Whether to also return S after the last token.
        key_mask: Booleans `[B, N]`. A token that is False leaves S as it is, and gives 0.
        offsets: Integers `[n + 1]` that cut each row into n packed sequences, each with a state of
            its own. A token outside them gives 0.

    Returns:
        The output `[B, H, N, Dv]`, in the memory order of v. With `return_state`, the pair of the
        output and the state, which is float32, or float64 for float64 inputs.

    Examples:
        >>> q, k, v = torch.randn(3, 1, 4, 100, 32)
        >>> gates = {"decay": -torch.rand(1, 4, 100), "beta": torch.rand(1, 4, 100)}
        >>> out, state = ag.linear_attention(q, k, v, **gates, normalize_qk=True, return_state=True)
        >>> out.shape, state.shape
        (torch.Size([1, 4, 100, 32]), torch.Size([1, 4, 32, 32]))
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
    """Convolves each channel over the current token and the W - 1 tokens before it.

    Args:
        x: The tokens, `[B, N, C]`.
        weight: The taps, `[C, W]`, with W up to 16. The last tap is on the current token.
        bias: Added to each channel, `[C]`.
        activation: None, or `"silu"` to apply that function to the result.
        state: The tokens before the first, `[sequences, W - 1, C]` in the dtype of x. The default
            is 0.
        return_state: Whether to also return the last W - 1 tokens, as the next call's `state`.
        key_mask: Booleans `[B, N]`. A token that is False is skipped, and gives 0.
        offsets: The bounds of packed sequences, as for
            [`linear_attention`][AttentionGrid.linear_attention].

    Returns:
        The output `[B, N, C]`, or with `return_state` the pair of the output and the state.

    Examples:
        >>> ag.causal_conv1d(torch.ones(1, 3, 1), torch.tensor([[10.0, 1.0]])).flatten()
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
