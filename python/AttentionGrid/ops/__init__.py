"""The C++ ops as PyTorch operators. Importing this package registers all of them."""

from . import aft as aft
from . import attention as attention
from . import buckets as buckets
from . import hierarchical as hierarchical
from . import landmark as landmark
from . import merge as merge
from . import pattern_tensors as pattern_tensors
from . import rotary as rotary
from . import routing as routing
from . import tokens as tokens
from . import weights as weights
