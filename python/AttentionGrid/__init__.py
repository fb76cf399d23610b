"""Fast attention mechanisms, forward and backward, on CPU and CUDA."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from ._native import __version__ as __version__
from ._native import available_isas as available_isas
from ._native import built_with_cuda as built_with_cuda
from ._native import current_isa as current_isa
from ._native import use_isa as use_isa

if TYPE_CHECKING:
    from . import distributed as distributed
    from . import integrations as integrations
    from . import jax as jax
    from . import patterns as patterns
    from . import utils as utils
    from .jax.blockwise import Blockwise_LM_Head as Blockwise_LM_Head
    from .jax.blockwise import BlockwiseParallelJax as BlockwiseParallelJax
    from .jax.blockwise import blockwise_compute_attn as blockwise_compute_attn
    from .jax.blockwise import blockwise_compute_ffn as blockwise_compute_ffn
    from .jax.blockwise import blockwise_cross_entropy as blockwise_cross_entropy
    from .layers.aft import AFTAttention as AFTAttention
    from .layers.aft import AFTConv1d as AFTConv1d
    from .layers.aft import AFTConv2d as AFTConv2d
    from .layers.aft import AFTFull as AFTFull
    from .layers.aft import AFTLocal as AFTLocal
    from .layers.aft import AFTSimple as AFTSimple
    from .layers.aft import AFTState as AFTState
    from .layers.base import AbstractAttention as AbstractAttention
    from .layers.base import ProjectedAttention as ProjectedAttention
    from .layers.cache import KVCache as KVCache
    from .layers.colt5 import Colt5Attention as Colt5Attention
    from .layers.colt5 import Colt5FeedForward as Colt5FeedForward
    from .layers.cross import CrossAttention as CrossAttention
    from .layers.dilated import DilatedAttention as DilatedAttention
    from .layers.dilated import LongNet as LongNet
    from .layers.flash import FlashAttention as FlashAttention
    from .layers.flash import FlashMHA as FlashMHA
    from .layers.hashed import HashAttention as HashAttention
    from .layers.hierarchical import HierarchicalAttention as HierarchicalAttention
    from .layers.landmark import LandmarkAttention as LandmarkAttention
    from .layers.local import GlobalAttention as GlobalAttention
    from .layers.local import LocalAttention as LocalAttention
    from .layers.multihead import MultiheadAttention as MultiheadAttention
    from .layers.multihead import swap_attention as swap_attention
    from .layers.paged import PagedKVCache as PagedKVCache
    from .layers.plain import MultiQueryAttention as MultiQueryAttention
    from .layers.plain import SelfAttention as SelfAttention
    from .layers.rotary import Rotary as Rotary
    from .layers.weave import insert_landmarks as insert_landmarks
    from .models.attention import Attention as Attention
    from .models.autoregressive import AutoregressiveWrapper as AutoregressiveWrapper
    from .models.base import AbstractDecoder as AbstractDecoder
    from .models.base import AbstractEncoder as AbstractEncoder
    from .models.base import AbstractTransformer as AbstractTransformer
    from .models.blockwise import BlockwiseParallel as BlockwiseParallel
    from .models.cache import ModelCache as ModelCache
    from .models.feed_forward import FeedForward as FeedForward
    from .models.stacks import CrossAttender as CrossAttender
    from .models.stacks import Decoder as Decoder
    from .models.stacks import Encoder as Encoder
    from .models.transformer import TransformerWrapper as TransformerWrapper
    from .ops.aft import aft as aft
    from .ops.aft import aft_conv as aft_conv
    from .ops.aft import aft_decode as aft_decode
    from .ops.attention import attention as attention
    from .ops.buckets import lsh_buckets as lsh_buckets
    from .ops.dynamic_sparse import dynamic_sparse_attention as dynamic_sparse_attention
    from .ops.dynamic_sparse import hash_sparse_attention as hash_sparse_attention
    from .ops.dynamic_sparse import qk_sparse_attention as qk_sparse_attention
    from .ops.hierarchical import hierarchical_attention as hierarchical_attention
    from .ops.landmark import FusedLandmarkAttention as FusedLandmarkAttention
    from .ops.landmark import fused_landmark_attention as fused_landmark_attention
    from .ops.loss import linear_cross_entropy as linear_cross_entropy
    from .ops.merge import merge_attention as merge_attention
    from .ops.paged import paged_attention as paged_attention
    from .ops.reordered_sparse import hash_sparse_attention_kernel as hash_sparse_attention_kernel
    from .ops.reordered_sparse import qk_sparse_attention_kernel as qk_sparse_attention_kernel
    from .ops.rotary import rotary_embedding as rotary_embedding
    from .ops.routing import soft_top_k as soft_top_k
    from .ops.sdpa import scaled_dot_product_attention as scaled_dot_product_attention
    from .ops.tokens import compact as compact
    from .ops.tokens import pad_index as pad_index
    from .ops.tokens import sort_bucketed_attention as sort_bucketed_attention
    from .ops.weights import attention_weights as attention_weights
    from .patterns import Pattern as Pattern

# These load on first use, so that importing the package imports no framework.
_SUBMODULES = ("distributed", "integrations", "ops", "patterns", "utils")
# Not in dir(), since help() and completion would then import JAX, or fail without it.
_JAX_NAMES = (
    "BlockwiseParallelJax",
    "Blockwise_LM_Head",
    "blockwise_compute_attn",
    "blockwise_compute_ffn",
    "blockwise_cross_entropy",
)
_HOMES = {
    "AFTAttention": "layers.aft",
    "AFTConv1d": "layers.aft",
    "AFTConv2d": "layers.aft",
    "AFTFull": "layers.aft",
    "AFTLocal": "layers.aft",
    "AFTSimple": "layers.aft",
    "AFTState": "layers.aft",
    "AbstractAttention": "layers.base",
    "AbstractDecoder": "models.base",
    "AbstractEncoder": "models.base",
    "AbstractTransformer": "models.base",
    "Attention": "models.attention",
    "AutoregressiveWrapper": "models.autoregressive",
    "BlockwiseParallel": "models.blockwise",
    "CrossAttender": "models.stacks",
    "Decoder": "models.stacks",
    "Encoder": "models.stacks",
    "FeedForward": "models.feed_forward",
    "ModelCache": "models.cache",
    "TransformerWrapper": "models.transformer",
    "Colt5Attention": "layers.colt5",
    "Colt5FeedForward": "layers.colt5",
    "CrossAttention": "layers.cross",
    "DilatedAttention": "layers.dilated",
    "FlashAttention": "layers.flash",
    "FlashMHA": "layers.flash",
    "FusedLandmarkAttention": "ops.landmark",
    "GlobalAttention": "layers.local",
    "HashAttention": "layers.hashed",
    "HierarchicalAttention": "layers.hierarchical",
    "KVCache": "layers.cache",
    "LandmarkAttention": "layers.landmark",
    "LocalAttention": "layers.local",
    "LongNet": "layers.dilated",
    "MultiQueryAttention": "layers.plain",
    "MultiheadAttention": "layers.multihead",
    "Pattern": "patterns",
    "ProjectedAttention": "layers.base",
    "PagedKVCache": "layers.paged",
    "Rotary": "layers.rotary",
    "SelfAttention": "layers.plain",
    "aft": "ops.aft",
    "aft_conv": "ops.aft",
    "aft_decode": "ops.aft",
    "attention": "ops.attention",
    "attention_weights": "ops.weights",
    "compact": "ops.tokens",
    "dynamic_sparse_attention": "ops.dynamic_sparse",
    "fused_landmark_attention": "ops.landmark",
    "hash_sparse_attention": "ops.dynamic_sparse",
    "hash_sparse_attention_kernel": "ops.reordered_sparse",
    "hierarchical_attention": "ops.hierarchical",
    "insert_landmarks": "layers.weave",
    "linear_cross_entropy": "ops.loss",
    "lsh_buckets": "ops.buckets",
    "merge_attention": "ops.merge",
    "pad_index": "ops.tokens",
    "qk_sparse_attention": "ops.dynamic_sparse",
    "qk_sparse_attention_kernel": "ops.reordered_sparse",
    "paged_attention": "ops.paged",
    "rotary_embedding": "ops.rotary",
    "scaled_dot_product_attention": "ops.sdpa",
    "soft_top_k": "ops.routing",
    "sort_bucketed_attention": "ops.tokens",
    "swap_attention": "layers.multihead",
}


def __getattr__(name: str) -> Any:
    if name in _SUBMODULES or name == "jax":
        return import_module(f".{name}", __name__)
    if name in _JAX_NAMES:
        return getattr(import_module(".jax.blockwise", __name__), name)
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    globals()[name] = getattr(import_module(f".{_HOMES[name]}", __name__), name)
    return globals()[name]


def __dir__() -> list[str]:
    return sorted({*globals(), *_SUBMODULES, *_HOMES})
