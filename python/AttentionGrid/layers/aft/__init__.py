"""The layers of the Attention Free Transformer (Zhai et al., arXiv 2105.14103)."""

from .attention import AFTAttention
from .base import AFTLayer
from .conv import AFTConv1d, AFTConv2d
from .forms import AFTFull, AFTLocal, AFTSimple

__all__ = [
    "AFTAttention",
    "AFTConv1d",
    "AFTConv2d",
    "AFTFull",
    "AFTLayer",
    "AFTLocal",
    "AFTSimple",
]
