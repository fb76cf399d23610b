"""The families whose layers are swapped, by the names of their folders in transformers 5.27."""

from typing import Any

# Their `expand_kv` is DeepSeek's, and they hand its results to the interface as they are.
LATENT = frozenset(
    {
        *("axk1", "axk2", "bailing_hybrid", "deepseek_v2", "deepseek_v3", "deepseek_v32"),
        *("dots3_note", "glm4_moe_lite", "glm5_next", "glm_moe_dsa", "hy_v4", "hy_v4_vl"),
        *("kimi_linear", "longcat_flash", "minicpm3", "mistral4", "mistral_large4", "youtu"),
    }
)

# Their indexer's score is Σ_h weights · relu(scale · q·k), in the steps that `Scores` follows.
DEEPSEEK_INDEXER = frozenset(
    {"axk2", "deepseek_v32", "dots3_note", "glm_moe_dsa", "hy_v4", "hy_v4_vl", "mistral_large4"}
)
_INDEXED_HYBRIDS = frozenset({"glm5_next", "qwen4", "qwen4_exp", "qwen4_moe"})
# They hand the mask of their selection to the interface as it is.
SELECTING = DEEPSEEK_INDEXER | _INDEXED_HYBRIDS | {"kolibri1_1"}

MAMBA_1 = frozenset({"falcon_mamba", "jamba", "mamba", "zamba"})
_INKLING = frozenset({"inkling", "inkling2", "inkling2_loop"})
LINEAR = frozenset(
    {
        *("lara_mini", "olmo_hybrid", "qwen3_5", "qwen3_5_moe", "qwen3_next"),  # Delta rule.
        *("bailing_hybrid", "kimi_linear"),  # KDA.
        *("bamba", "falcon_h1", "granitemoehybrid", "mamba2", "nemotron_h", "zamba2"),  # Mamba-2.
        *("lfm2", "lfm2_moe", "lfm3", "liquid_codec"),  # The convolution alone.
        *(_INDEXED_HYBRIDS | MAMBA_1 | _INKLING),
    }
)

# Some layer of theirs reads no mark of packed documents, or is not handed one.
READ_NO_MARKS = MAMBA_1 | _INKLING | {"deepseek_v4", "kolibri1_1", "minimax_m3_vl"}
# Their heads hand the base model only the arguments that they name.
DROP_KEYWORDS = frozenset({"falcon_mamba", "mamba"})

ALL = LATENT | SELECTING | LINEAR | READ_NO_MARKS


def family_of(definition: Any) -> str:
    """The folder of transformers that defines a class or a function, or else its module."""
    module = getattr(definition, "__module__", None) or ""
    return module.split(".")[2] if module.startswith("transformers.models.") else module
