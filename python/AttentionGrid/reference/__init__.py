"""The specification: each op as its formula reads, in plain PyTorch, and the rule for accuracy.

Nothing here calls a kernel of ours. Each function computes in the dtype of its first argument. In
float64 it is the reference; in the kernel's own dtype it shows the error of plain PyTorch.
"""

from .accuracy import DTYPES as DTYPES
from .accuracy import allowed_error as allowed_error
from .accuracy import assert_accurate as assert_accurate
from .accuracy import assert_all_accurate as assert_all_accurate
from .accuracy import assert_matches as assert_matches
from .accuracy import differentiate as differentiate
from .accuracy import dtype_name as dtype_name
from .accuracy import largest_error as largest_error
from .accuracy import relative_error as relative_error
from .accuracy import results_of as results_of
from .attention_free import aft as aft
from .attention_free import dense_band as dense_band
from .hierarchical import hierarchical_attention as hierarchical_attention
from .landmark import landmark_attention as landmark_attention
from .linear import causal_conv1d as causal_conv1d
from .linear import linear_attention as linear_attention
from .loss import linear_cross_entropy as linear_cross_entropy
from .quantize import dequantize_kv as dequantize_kv
from .rotary import rotary_embedding as rotary_embedding
from .routing import soft_top_k as soft_top_k
from .softmax import attention as attention
from .softmax import merge_attention as merge_attention
from .softmax import weights as weights
from .sparse import neighborhood_mask as neighborhood_mask
from .sparse import selected_mask as selected_mask
from .sparse import top_keys as top_keys
