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
) -> Tensor:
    """The mean over no targets is 0."""
    logits = linear(hidden, weight, bias).reshape(targets.numel(), len(weight))
    classes = targets.flatten().long()
    losses = cross_entropy(logits, classes, ignore_index=ignore_index, reduction="none")
    if reduction == "none":
        return losses.view(targets.shape)
    count = (targets != ignore_index).sum().clamp(min=1) if reduction == "mean" else 1
    return losses.sum() / count
