"""The formulas that the kernels must match, and the rule for how closely."""

import torch

DTYPES = [torch.float32, torch.bfloat16, torch.float16]


def dtype_name(dtype):
    return str(dtype).removeprefix("torch.")


def weights(
    q,
    k,
    *,
    causal=False,
    top_left=False,
    scale=None,
    mask=None,
    bias=None,
    relative_bias=None,
    alibi_slopes=None,
    softcap=None,
    sinks=None,
    kv_lengths=None,
):
    """The probabilities [B, H, Nq, Nk] and the log-sum-exp, computed in the dtype of q.

    An integer mask counts how many times each pair enters the softmax.
    """
    (batch, heads, nq, width), nk = q.shape, k.shape[2]
    lengths = torch.full((batch,), nk, device=q.device) if kv_lengths is None else kv_lengths
    lengths = lengths.view(batch, 1, 1, 1)
    j = torch.arange(nk, device=q.device)
    position = torch.arange(nq, device=q.device)[:, None] + (0 if top_left else 1) * (lengths - nq)

    count = (j < lengths).expand(batch, heads, nq, nk).long()
    if causal:
        count = count * (j <= position)
    if mask is not None:
        count = count * mask
    if bias is not None:
        count = count * (bias != -torch.inf)

    k = k.repeat_interleave(heads // k.shape[1], dim=1)
    logits = q @ k.mT * (max(width, 1) ** -0.5 if scale is None else scale)
    if softcap is not None:
        logits = softcap * torch.tanh(logits / softcap)
    if bias is not None:
        logits = logits + bias.to(q.dtype)
    if relative_bias is not None:
        radius = relative_bias.shape[1] // 2
        entry = radius + (j - position).clamp(-radius, radius)
        logits = logits + relative_bias.to(q.dtype)[:, entry[:, 0]].transpose(0, 1)
    if alibi_slopes is not None:
        logits = logits - (alibi_slopes.double()[..., None, None] * (position - j).abs()).to(
            q.dtype
        )
    logits = torch.where(count > 0, logits + count.to(q.dtype).log(), -torch.inf)

    sink = q.new_full((heads,), -torch.inf) if sinks is None else sinks.to(q.dtype)
    logits = torch.cat([logits, sink.view(1, heads, 1, 1).expand(batch, heads, nq, 1)], dim=-1)
    empty = (logits == -torch.inf).all(-1, keepdim=True)
    logits = logits.masked_fill(empty, 0)
    probabilities = logits.softmax(-1).masked_fill(empty, 0)[..., :nk]
    return probabilities, logits.logsumexp(-1).masked_fill(empty[..., 0], -torch.inf)


def attention(q, k, v, *, return_lse=False, gains=None, **options):
    """`gains` multiplies the probabilities, as dropout does."""
    probabilities, lse = weights(q, k, **options)
    if gains is not None:
        probabilities = probabilities * gains.to(q.dtype)
    out = probabilities @ v.repeat_interleave(q.shape[1] // v.shape[1], dim=1)
    return (out, lse) if return_lse else out


def differentiate(function, inputs, dtype=None, seed=0):
    """The results of `function(**inputs)` and the inputs' gradients under a random upstream one."""
    leaves = {name: x.detach().to(dtype or x.dtype).requires_grad_() for name, x in inputs.items()}
    results = function(**leaves)
    results = results if isinstance(results, tuple) else (results,)
    generator = torch.Generator().manual_seed(seed)
    # Values that every dtype holds exactly.
    upstream = [torch.randn(x.shape, generator=generator).bfloat16().half().to(x) for x in results]
    gradients = torch.autograd.grad(
        results, list(leaves.values()), upstream, materialize_grads=True
    )
    return {f"result {index}": x.detach() for index, x in enumerate(results)} | {
        f"gradient of {name}": x for name, x in zip(leaves, gradients, strict=True)
    }


def largest_error(x, exact):
    """Infinite unless `x` is finite wherever `exact` is, and equal to it elsewhere."""
    errors = (x.double() - exact).abs().masked_fill(x == exact, 0).nan_to_num(torch.inf, torch.inf)
    return errors.max().item() if errors.numel() else 0.0


def assert_accurate(name, ours, plain, exact, factor=2):
    """Our error is at most `factor` times plain PyTorch's, plus a floor.

    The floor covers the cases in which plain PyTorch happens to be exact: one rounding of the
    largest value for 16-bit results, and a few for the accumulator's own dtypes.
    """
    assert ours.shape == exact.shape, name
    finite = exact[exact.isfinite()].abs()
    size = max(finite.max().item() if finite.numel() else 0, 1)
    floor = size * torch.finfo(plain.dtype).eps * (1 if plain.dtype.itemsize == 2 else 16)
    error, allowed = largest_error(ours, exact), factor * largest_error(plain, exact) + floor
    assert allowed < torch.inf, f"{name}: plain PyTorch is not finite"
    assert error <= allowed, f"{name}: error {error:.3g}, allowed {allowed:.3g}"


def assert_matches(function, formula, **inputs):
    """Checks the results and gradients of `function` against `formula` in float64.

    Both take the inputs as keywords. Plain PyTorch is `formula` in the first input's dtype.
    `function` runs without gradients too, since that can take another kernel.
    """
    ours = differentiate(function, inputs)
    plain = differentiate(formula, inputs)
    exact = differentiate(formula, inputs, torch.float64)
    for name in exact:
        factor = 2 if name.startswith("result") else 3
        assert_accurate(name, ours[name], plain[name], exact[name], factor)

    with torch.no_grad():
        results = function(**inputs)
    for index, result in enumerate(results if isinstance(results, tuple) else (results,)):
        name = f"result {index}"
        assert_accurate(f"{name} without gradients", result, plain[name], exact[name])
