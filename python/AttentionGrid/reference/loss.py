"""The cross-entropy of a linear layer, with all of its logits."""

from torch import Tensor
from torch.nn.functional import cross_entropy, linear


def linear_cross_entropy(
    hidden: Tensor,
    weight: Tensor,
    targets: Tensor,
    bias: Tensor | None = None,
    ignore_index: int = -100,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
    class_weight: Tensor | None = None,
    softcap: float | None = None,
) -> Tensor:
    """The mean over no targets is 0."""
    logits = linear(hidden, weight, bias).reshape(targets.numel(), len(weight))
    if softcap is not None:
        logits = softcap * (logits / softcap).tanh()
    shares = logits.new_ones(len(weight)) if class_weight is None else class_weight.to(logits.dtype)
    classes = targets.flatten().long()
    losses = cross_entropy(
        logits,
        classes,
        shares,
        ignore_index=ignore_index,
        reduction="none",
        label_smoothing=label_smoothing,
    )
    if reduction == "none":
        return losses.view(targets.shape)
    if reduction == "sum":
        return losses.sum()
    counts = classes != ignore_index
    total = (shares[classes * counts] * counts).sum()
    return losses.sum() / total.where(total != 0, 1) * (total != 0)
