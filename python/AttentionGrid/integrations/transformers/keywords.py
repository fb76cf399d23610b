"""The keywords that a model may pass to its attention function, beyond those that it names."""

from typing import Any, NoReturn

from transformers import GenerationConfig

OFFSETS = ("cu_seq_lens_q", "cu_seq_lens_k")
MARKS = (*OFFSETS, "seq_idx")  # Of packed documents.
_APPLIED = {
    *("is_causal", "sliding_window", "position_ids", *MARKS),
    *("output_attentions", "layer_output_attentions"),
}
_IRRELEVANT = {
    # For flash-attention's launch.
    *("max_length_q", "max_length_k", "max_seqlen", "deterministic"),
    # Already in q, k and v.
    *("use_cache", "cache_position", "position_embeddings", "next_sequence_length"),
    # For the model's outputs and its loss.
    *("output_hidden_states", "output_router_logits", "return_dict", "logits_to_keep"),
    *("labels", "shift_labels", "num_items_in_batch", "ignore_index"),
    # The `generate` of a CTC model hands its options to `forward`.
    *GenerationConfig().to_dict(),
    # What tokenizers and processors return to every model.
    *("token_type_ids", "mm_token_type_ids", "special_tokens_mask", "offset_mapping", "length"),
}
_KNOWN = _APPLIED | _IRRELEVANT

# These change the attention, whichever other modules take them too.
NEVER_IRRELEVANT = frozenset({"pattern", "block_indices", "head_mask"})


def check_keywords(module: Any, kwargs: dict[str, Any]) -> None:
    """Refuses what is neither known nor an argument of another part of the same model.

    A swapped model goes on ignoring the keywords that it ignored before.
    """
    for name, value in kwargs.items():
        if name in _KNOWN or value is None:
            continue
        if name not in NEVER_IRRELEVANT and getattr(module, "_was_switched", False):
            continue
        if name not in getattr(module, "keywords_of_other_modules", ()):
            refuse(module, name)


def refuse(module: Any, name: str) -> NoReturn:
    if name == "pattern":
        raise NotImplementedError(
            f"attentiongrid: {type(module).__name__} got the keyword pattern, which cannot be "
            "applied to one call. Use swap_attention(model, pattern=...)"
        )
    raise NotImplementedError(
        f"attentiongrid: {type(module).__name__} got the keyword {name}, which cannot be applied. "
        'Leave it out, or, if the model passes it by itself, use attn_implementation="eager"'
    )
