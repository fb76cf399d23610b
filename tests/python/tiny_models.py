"""Tiny random models of any transformers architecture, shrunk from its default configuration."""

import copy
import inspect
import re

import torch
import transformers as hf
from transformers.models.auto import modeling_auto

VOCABULARY, WIDTH, HEADS, WINDOW = 160, 32, 4, 5
LENGTH = 12
_MOST_PARAMETERS = 20_000_000

# The first expression that matches the name of a whole-number setting gives its value.
_SIZES = {
    r".*vocab_size.*": VOCABULARY,
    r"(.*_)?(num_key_value_heads|num_kv_heads|kv_n_heads|num_query_groups)": HEADS // 2,
    r"(.*_)?(attention_heads|num_heads|n_heads?|num_\w+_heads)": HEADS,
    r"(.*_)?(head_dim|head_size|d_head|dim_head|d_kv|kv_channels)": WIDTH // HEADS,
    r"rotary_dim|image_embedding_size|mm_tokens_per_image": 4,
    r"(.*_)?(hidden_size|hidden_dim|d_model|n_embd|embed_dim|embedding_size|embedding_dim)": WIDTH,
    r"dim|emb_dim|d_embed|model_dim|projection_dim|proj_dim|lru_width|hidden_size_\w+": WIDTH,
    r".*(intermediate_size|ffn_dim|d_ff|d_inner|n_inner|dff|mlp_dim|dim_feedforward).*": WIDTH,
    r".*lora_rank|mamba_d_state|state_size|ssm_state_size|.*chunk_size": 8,
    r"(.*_)?(num_experts|num_local_experts|n_routed_experts)|zero_expert_num": 4,
    r"num_experts_per_tok(en)?|moe_topk|moe_k|top_k_experts|experts_per_token": 2,
    r"n_group|topk_group|n_groups|mamba_n_groups|first_k_dense_replace": 1,
    r"attn_layer_offset": 1,
    r"num_kv_shared_layers|num_nextn_predict_layers": 0,
    r"(.*_)?sliding_window(_size)?|attention_chunk_size|attention_window_size": WINDOW,
    r"index_topk|local_attention": 6,
    r"index_kpool|index_block_size|index_topk_blocks|num_frames|frames_per_clip": 2,
    r"max_source_positions|max_length": 32,
    r"output_channels|upsample_groups|codebook_dim|true_hidden_size|intra_bottleneck_size": WIDTH,
    r"num_pos_feats": WIDTH // 2,
    r"max_position_embeddings": 512,
    r"num_queries": 4,
}
# Some defaults are None, and only a checkpoint's configuration fills them in.
_UNSET = {"head_dim": WIDTH // HEADS, "num_key_value_heads": HEADS, "vocab_size": VOCABULARY}
_UNSET |= {"n_routed_experts": 4, "n_shared_experts": 1, "num_experts_per_tok": 2}
_DEPTH = re.compile(
    r"(\w+_)?(num_hidden_layers|num_layers|n_layers?)|(num_)?(en|de)coder_layers|depth"
)
_HEAD_WIDTH = re.compile(r".*(head_dim|head_size|rotary_dim|d_kv|kv_channels)")
_TOKEN = re.compile(r".*(token_id|token_index|_token_ids|pad_index|padding_idx)")
_FIRST_TASKS = ("IMAGE_TEXT_TO_TEXT", "SEQ_TO_SEQ_CAUSAL_LM", "SPEECH_SEQ_2_SEQ", "MASKED_LM")


class CannotShrink(Exception):
    """No tiny model of this architecture runs under `eager`."""


def _tables():
    first = [f"MODEL_FOR_{task}_MAPPING_NAMES" for task in (*_FIRST_TASKS, "CAUSAL_LM")]
    rest = [name for name in vars(modeling_auto) if re.fullmatch(r"MODEL_\w*MAPPING_NAMES", name)]
    return [getattr(modeling_auto, name) for name in first + rest]


def architectures():
    """The model types that an auto class can build."""
    return sorted({name for table in _tables() for name in table if name in hf.CONFIG_MAPPING})


def model_class(name):
    """With a head that generates, where the architecture has one."""
    found = next(table[name] for table in _tables() if name in table)
    return getattr(hf, found if isinstance(found, str) else found[0])


def _kept_layers(settings, depth):
    """The first layer of each kind, and at least two."""
    lists = [x for key, x in settings.items() if "type" in key and isinstance(x, list)]
    kinds = [str([x[i] for x in lists if len(x) == depth]) for i in range(depth)]
    kept = {kinds.index(kind) for kind in kinds}
    return sorted(kept if len(kept) > 1 else range(min(depth, 2)))


def _shrunk_settings(config, keep_heads, derive):
    """`keep_heads` leaves each head its width. `derive` leaves all else to the constructor."""
    settings = config.to_dict()
    small = {} if derive else dict(settings)
    for key, value in settings.items():
        part = getattr(config, key, None) if isinstance(value, dict) else None
        if isinstance(part, hf.PreTrainedConfig):
            small[key] = _shrunk_settings(part, keep_heads, derive) | {
                "model_type": part.model_type
            }
        elif _TOKEN.fullmatch(key) and isinstance(value, int | list):
            ids = [x if x < 100 else 100 + x % 59 for x in torch.tensor(value).view(-1).tolist()]
            small[key] = ids if isinstance(value, list) else ids[0]
        elif key == "image_size" and "tubelet_size" in settings:
            small[key] = 32
        elif key == "image_size" and isinstance(value, list) and "patch_size" in settings:
            small[key] = [4 * torch.tensor(settings["patch_size"]).max().item()] * 2
        elif value is None and key in _UNSET and not derive and not keep_heads:
            small[key] = _UNSET[key]
        elif type(value) is not int or value <= 0 or (keep_heads and _HEAD_WIDTH.fullmatch(key)):
            continue
        elif _DEPTH.fullmatch(key) and "depths" not in settings:
            kept = range(min(value, 4)) if derive else _kept_layers(settings, value)
            small[key] = len(kept)
            for other, each in settings.items():
                if isinstance(each, list) and len(each) == value and not derive:
                    small[other] = [each[i] for i in kept]
        elif key == "image_size" and type(settings.get("patch_size")) is int:
            small[key] = value if "depths" in settings else min(value, 4 * settings["patch_size"])
        else:
            sizes = (size for name, size in _SIZES.items() if re.fullmatch(name, key))
            if (size := next(sizes, value)) < value:
                small[key] = size
    _keep_consistent(settings, small, keep_heads)
    return small


def _keep_consistent(settings, small, keep_heads):
    """Restores what the default sizes had in common."""
    heads = settings.get("num_attention_heads")
    if heads and settings.get("num_key_value_heads") == heads:
        small["num_key_value_heads"] = small.get("num_attention_heads", heads)
    if "mrope_section" in (rope := settings.get("rope_parameters") or {}) and not keep_heads:
        pairs = int(WIDTH // HEADS * rope.get("partial_rotary_factor", 1)) // 2
        small["rope_parameters"] = rope | {
            "mrope_section": [pairs - 2 * (pairs // 3), *[pairs // 3] * 2]
        }
    if "qk_head_dim" in small and not keep_heads:
        small["qk_head_dim"] = 2 * WIDTH // HEADS
    if isinstance(settings.get("depths"), list):
        small["depths"] = [min(x, 2) for x in settings["depths"]]
        if isinstance(settings.get("num_heads"), list):  # One for each stage, as in Swin.
            small |= {"num_heads": [2] * len(small["depths"]), "embed_dim": 8}
            small.pop("hidden_size", None)
    if small.get("text_config") and isinstance(vision := small.get("vision_config"), dict):
        # The images are projected to the width of the text.
        key = "hidden_size" if "embed_dim" in vision else "out_hidden_size"
        if key in vision and "depth" in vision:
            vision[key] = small["text_config"].get("hidden_size", WIDTH)
    if "mamba_d_head" in small:
        small["mamba_d_head"] = "auto"
    if "per_layer_config" in small and small["num_hidden_layers"] < settings["num_hidden_layers"]:
        del small["per_layer_config"]
    for key in ("out_features", "out_indices", "_out_features", "_out_indices", "stage_names"):
        if "depths" not in settings and "num_hidden_layers" in small:
            small.pop(key, None)
    if keep_heads and type(heads) is int and type(settings.get("hidden_size")) is int:
        width = settings.get("head_dim") or settings["hidden_size"] // heads
        small["hidden_size"] = small.get("num_attention_heads", heads) * width


def tiny_configs(name):
    """Ways to shrink the architecture, each a function that may raise. The smallest is first."""

    def shrink(keep_heads, derive):
        kind = hf.CONFIG_MAPPING[name]
        settings = _shrunk_settings(kind(), keep_heads, derive)
        return kind(**{key: x for key, x in settings.items() if key != "model_type"})

    ways = [(False, False), (False, True), (True, False), (True, True)]
    return [lambda way=way: shrink(*way) for way in ways]


def build(kind, config, implementation):
    """The same weights for every implementation, so large that attention is far from uniform."""
    count = 0

    def limit(module, name, parameter):
        nonlocal count
        count += 0 if parameter is None else parameter.numel()
        if count > _MOST_PARAMETERS:
            raise CannotShrink(f"over {_MOST_PARAMETERS} parameters, at {type(module).__name__}")

    torch.manual_seed(0)
    with torch.nn.modules.module.register_module_parameter_registration_hook(limit):
        model = kind._from_config(
            copy.deepcopy(config), attn_implementation=implementation, dtype=torch.float32
        )
    torch.manual_seed(0)
    for x in (x.data for x in model.parameters() if x.is_floating_point() and x.numel()):
        if x.ndim < 2:
            x.add_(0.2 * torch.randn_like(x))  # Opens the gates that start at 0.
        else:
            is_stack = x.ndim == 3 and x.shape[2] > 16  # Of experts' matrices, and no convolution.
            x.normal_(std=1.2 * (x.shape[2] if is_stack else x[0].numel()) ** -0.5)
    return model.eval()


def _setting(config, *names, default=None):
    parts = [getattr(config, key, None) for key in config.sub_configs]
    values = (getattr(x, name, None) for x in (*parts[::-1], config) for name in names)
    return next((x for x in values if x is not None), default)


def image_inputs(config):
    """Guesses at the keywords for two images."""
    config = getattr(config, "vision_config", None) or config
    size = _setting(config, "image_size", default=64)
    size = (size, size) if isinstance(size, int) else tuple(size)[-2:]
    channels = _setting(config, "num_channels", default=3)
    frames = _setting(config, "num_frames", "frames_per_clip", default=2)
    yield {"pixel_values": torch.randn(2, channels, *size)}
    if isinstance(patch := _setting(config, "patch_size"), int):
        width = channels * patch**2 * _setting(config, "temporal_patch_size", default=1)
        grid = torch.tensor([[1, 4, 4]] * 2)
        yield {"pixel_values": torch.randn(32, width), "image_grid_thw": grid}
        yield {"pixel_values": torch.randn(32, width), "grid_thw": grid}
    for name in ("pixel_values", "pixel_values_videos"):
        yield {name: torch.randn(2, frames, channels, *size)}


def _audio_inputs(config):
    names = (
        "num_mel_bins",
        "feature_size",
        "input_feat_per_channel",
        "feature_projection_input_dim",
    )
    bins = _setting(config, *names, default=80)
    frames = 2 * _setting(config, "max_source_positions", default=32)
    yield {"input_values": torch.randn(2, 4000)}
    yield {"input_values": torch.randn(2, 1, 4000)}
    yield {"input_values": torch.randn(2, _setting(config, "max_length", default=64), bins)}
    yield {"input_features": torch.randn(2, 64, bins)}
    yield {"input_features": torch.randn(2, bins, frames)}


def _candidate_inputs(model):
    names = inspect.signature(model.forward).parameters
    text = {"input_ids": torch.randint(10, 90, (2, LENGTH))} if "input_ids" in names else {}
    shared = {"decoder_input_ids": torch.randint(10, 90, (2, 7))}
    shared = shared if "decoder_input_ids" in names else {}
    if text:
        yield text | shared
    for guess in (image_inputs, _audio_inputs):
        for other in guess(model.config):
            if all(name in names for name in other):
                yield text | shared | other
    if "hidden_states" in names and "grid_thw" in names:
        patches = list(image_inputs(model.config))[2]
        yield {"hidden_states": patches["pixel_values"], "grid_thw": patches["grid_thw"]}


def tiny_model(name):
    """An `eager` model of the architecture, its configuration, and a batch of two that it runs."""
    errors = []
    for shrink in tiny_configs(name):
        try:
            config = shrink()
            model = build(model_class(name), config, "eager")
            candidates = list(_candidate_inputs(model))
        except Exception as error:
            errors.append(error)
            continue
        if not candidates:
            raise CannotShrink("it takes neither text, images nor sound")
        for inputs in candidates:
            try:
                with torch.no_grad():
                    model(**inputs)
                return model, config, inputs
            except Exception as error:
                errors.append(error)
    reasons = dict.fromkeys(f"{type(x).__name__}: {' '.join(str(x).split())[:150]}" for x in errors)
    raise CannotShrink(" | ".join(reasons))
