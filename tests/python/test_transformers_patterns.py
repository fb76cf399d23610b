"""`swap_attention(model, pattern=...)` against `eager` with the pattern as a dense mask."""

import copy
import pickle

import pytest
import torch
import transformers as hf

from architecture_cases import under_pattern
from AttentionGrid import patterns, swap_attention
from transformers_support import (
    CACHE,
    DECODERS,
    GENERATING,
    GROUPED,
    SIZES,
    assert_close,
    batch,
    each_decoder,
    enable_checkpointing,
    swapped_pair,
)

WINDOW, SINKS, TRAINED = 6, 3, 24
STREAMING = patterns.window(WINDOW) | patterns.prefix(SINKS)
_RANDOM = torch.rand(1, 4, 64, 64, generator=torch.Generator().manual_seed(0))
_SELF = patterns.window(0)
PATTERNS = {
    "window": patterns.window(2),
    "sinks": patterns.causal() & (patterns.window(2) | patterns.prefix(2)),
    "sinks in a window": (patterns.window(1) | patterns.prefix(2)) & patterns.window(8),
    "dilated": patterns.dilated(6, 2) | _SELF,
    "global": patterns.window(1) | patterns.global_tokens(_RANDOM[0, 0, 0] < 0.3),
    "buckets": patterns.buckets(*[(_RANDOM[:, :, 0] * 2).long()] * 2),
    "blocks": patterns.blocks(_RANDOM[..., :22, :22] < 0.5, 3) | _SELF,
    "mask": patterns.from_mask(_RANDOM < 0.5) | _SELF,
}


def assert_generates_the_same(ours, eager, pattern, new_tokens=6, **options):
    inputs = batch("cpu")
    generated = ours.generate(**inputs, **GENERATING, **options, max_new_tokens=new_tokens)
    mask = torch.nn.functional.pad(inputs["attention_mask"], (0, new_tokens - 1), value=1)
    positions = (mask.cumsum(1) - 1).clamp(min=0)
    with under_pattern(eager, pattern, mask), torch.no_grad():
        logits = eager(generated.sequences[:, :-1], attention_mask=mask, position_ids=positions)[0]
    assert_close(torch.stack(generated.logits, dim=1), logits[:, 11:])


@pytest.mark.parametrize("kind", PATTERNS)
@pytest.mark.parametrize("name", ["llama", "gemma2: softcap"])
def test_training_and_generation_with_left_padding(name, kind):
    ours, eager = swapped_pair(DECODERS[name](), pattern=PATTERNS[kind])
    for cache in (None, "dynamic", "static"):
        options = {"cache_implementation": cache, "disable_compile": True}
        assert_generates_the_same(ours, eager, PATTERNS[kind], **options)

    def run(model):
        logits = model.train()(**inputs, use_cache=False).logits[inputs["attention_mask"].bool()]
        return logits, torch.autograd.grad(logits.square().mean(), list(model.parameters()))

    enable_checkpointing(ours)
    inputs = batch("cpu")
    for mask in (inputs["attention_mask"], torch.ones(3, 12).long()):
        inputs["attention_mask"] = mask
        with under_pattern(eager, PATTERNS[kind], mask):
            assert_close(run(ours), run(eager))


@each_decoder
@pytest.mark.parametrize("kind", ["window", "sinks"])
def test_generation_from_a_cache_that_forgets(name, kind):
    ours, eager = swapped_pair(DECODERS[name](), pattern=PATTERNS[kind])
    assert_generates_the_same(ours, eager, PATTERNS[kind], new_tokens=32)


@pytest.mark.parametrize("kind", PATTERNS)
def test_a_packed_document_gives_what_it_gives_alone(kind):
    model, _ = swapped_pair(DECODERS["llama"](), pattern=PATTERNS[kind])
    ids, lengths = torch.randint(2, 50, (1, 24)), [7, 11, 6]
    positions = torch.cat([torch.arange(n) for n in lengths])[None]
    alone = torch.cat([model(x).logits for x in ids.split(lengths, dim=1)], dim=1)
    for use_cache in (False, True):
        assert_close(model(ids, position_ids=positions, use_cache=use_cache).logits, alone)


def in_pieces(model, ids, sizes, mask=None):
    """The logits, and the most slots that the cache held between steps."""
    cache, logits, most, end = None, [], 0, 0
    for piece in ids.split(sizes, dim=1):
        end += piece.shape[1]
        inputs = {} if mask is None else {"attention_mask": mask[:, :end]}
        output = model(piece, **inputs, **{CACHE: cache})
        cache = output[CACHE]
        logits.append(output.logits)
        most = max(most, *(x.keys.shape[2] for x in cache.layers))
    return torch.cat(logits, dim=1), most


ROTARY = {
    "halves": lambda **x: hf.LlamaConfig(**GROUPED | x),
    "interleaved, in part": lambda **x: hf.GlmConfig(**GROUPED | x),
    "interleaved": lambda **x: hf.CohereConfig(**GROUPED | x, logit_scale=1.0),
    "in part": lambda **x: hf.GPTNeoXConfig(**SIZES | x, rotary_pct=0.5),
    "in no layer": lambda **x: hf.SmolLM3Config(**GROUPED | x, no_rope_layer_interval=1),
    "yarn, with sink logits": lambda **x: hf.GptOssConfig(
        **GROUPED | x, layer_types=["full_attention"], num_local_experts=2, num_experts_per_tok=1
    ),
}


@pytest.mark.parametrize("name", ROTARY)
@torch.no_grad()
def test_past_the_trained_length_the_sinks_stand_before_the_window(name):
    """With one layer, that is the model run on the sinks and the window alone."""
    config = ROTARY[name](num_hidden_layers=1, max_position_embeddings=TRAINED)
    ours, eager = swapped_pair(config, pattern=STREAMING)
    ids = torch.randint(2, 50, (1, 100))
    windows = ids[0, TRAINED - WINDOW :].unfold(0, WINDOW + 1, 1)
    past = eager(torch.cat([ids[:, :SINKS].expand(len(windows), -1), windows], dim=1)).logits
    with under_pattern(eager, STREAMING, torch.ones(1, TRAINED)):
        expected = torch.cat([eager(ids[:, :TRAINED]).logits, past[None, :, -1]], dim=1)
    for sizes in (100, 9, [20, 41, *[1] * 39]):
        assert_close(in_pieces(ours, ids, sizes)[0], expected)


def streaming_llama(**options):
    config = hf.LlamaConfig(**GROUPED, max_position_embeddings=TRAINED)
    return swapped_pair(config, pattern=STREAMING, **options)[0]


@pytest.mark.parametrize("seed", range(3))
@torch.no_grad()
def test_a_padded_stream_gives_what_it_gives_alone_in_bounded_memory(seed):
    torch.manual_seed(seed)
    model, ids = streaming_llama(), torch.randint(2, 50, (4, 200))
    starts = [0, 31, *torch.randint(120, (2,)).tolist()]
    mask = (torch.arange(200) >= torch.tensor(starts)[:, None]).long()
    logits, most = in_pieces(model, ids, 5 + 6 * seed, mask)
    assert most < WINDOW + SINKS + 32
    for row, start in enumerate(starts):
        assert_close(logits[row, start:], model(ids[row, start:][None], use_cache=False).logits[0])


@torch.no_grad()
def test_padding_among_the_kept_sinks_stays_hidden():
    model, ids = streaming_llama(), torch.randint(2, 50, (1, 90))
    mask = torch.ones_like(ids).index_fill(1, torch.tensor([1, 32, 34, 64]), 0)
    assert_close(in_pieces(model, ids, 7, mask)[0], model(ids, mask, use_cache=False).logits)


def test_beams_and_a_copy_of_the_model_stream():
    model = streaming_llama()
    inputs = batch("cpu") | GENERATING | {"max_new_tokens": 40, "num_beams": 2}
    whole = copy.deepcopy(model).generate(**inputs, cache_implementation="dynamic")
    assert_close(model.generate(**inputs).logits, whole.logits)


def test_a_pickle_keeps_the_pattern_and_a_second_swap_removes_it():
    model, ids = streaming_llama(), torch.randint(2, 50, (1, 60))
    loaded = pickle.loads(pickle.dumps(model))
    assert torch.equal(loaded(ids).logits, model(ids).logits)
    plain = hf.LlamaForCausalLM(copy.deepcopy(model.config)).eval()
    plain.load_state_dict(model.state_dict())
    assert torch.equal(swap_attention(loaded)(ids).logits, plain(ids).logits)


@torch.no_grad()
def test_a_stream_is_as_exact_after_a_billion_tokens():
    model, ids = streaming_llama(), torch.randint(2, 50, (1, 120))
    early = model(ids[:, :80])[CACHE]
    late = copy.deepcopy(early)
    for layer in late.layers:
        layer.forgotten += 10**9
    # By the last tokens, no layer sees the window that was rotated before the jump.
    logits = [model(ids[:, 80:], **{CACHE: x}).logits[:, -10:] for x in (late, early)]
    assert_close(*logits)


def test_gradients_and_weights_past_the_trained_length():
    model, embeddings = streaming_llama(), torch.randn(1, 30, 32, requires_grad=True)
    output = model(inputs_embeds=embeddings, output_attentions=True)
    visible = (STREAMING & patterns.causal()).to_dense(30, 30)
    assert torch.equal(output.attentions[0] > 0, visible.expand(1, 4, 30, 30))
    assert_close(output.attentions[0].sum(3), torch.ones(1, 4, 30))

    direction = torch.randn_like(embeddings) * (torch.arange(30) < SINKS)[:, None] * 1e-2
    (gradient,) = torch.autograd.grad(output.logits[0, -1, 0], embeddings)
    ends = [model(inputs_embeds=embeddings + x).logits[0, -1, 0] for x in (direction, -direction)]
    torch.testing.assert_close(
        (gradient * direction).sum(), (ends[0] - ends[1]) / 2, rtol=0.02, atol=0
    )


@pytest.mark.parametrize(
    "config",
    [
        lambda **x: hf.LlamaConfig(**x, rope_parameters={"rope_type": "dynamic", "factor": 2.0}),
        lambda **x: hf.Llama4TextConfig(
            **x, num_local_experts=2, intermediate_size_mlp=32, no_rope_layer_interval=2
        ),
    ],
    ids=["dynamic", "llama4"],
)
def test_sinks_that_cannot_move_are_refused_past_the_trained_length(config):
    model, _ = swapped_pair(config(**GROUPED, max_position_embeddings=TRAINED), pattern=STREAMING)
    ids = torch.randint(2, 50, (1, TRAINED + 1))
    model(ids[:, 1:])
    with pytest.raises(NotImplementedError, match="only plain rotary embedding"):
        model(ids)


@pytest.mark.parametrize(
    ("config", "pattern", "message"),
    [
        (lambda: hf.BertConfig(**SIZES), STREAMING, "no causal self-attention"),
        (lambda: hf.BloomConfig(**SIZES), STREAMING, "code of its own"),
        (DECODERS["llama"], patterns.packed(torch.tensor([0, 5])), "rows of one call"),
    ],
    ids=["encoder", "own code", "packed"],
)
def test_a_pattern_that_cannot_apply_is_refused_and_changes_nothing(config, pattern, message):
    model = hf.AutoModel.from_config(config(), attn_implementation="eager")
    with pytest.raises(ValueError, match=message):
        swap_attention(model, pattern=pattern)
    assert model.config._attn_implementation == "eager"


def test_a_pattern_is_never_ignored():
    model, eager = swapped_pair(DECODERS["llama"](), pattern=PATTERNS["global"])
    ids = torch.randint(2, 50, (1, 65))
    with pytest.raises(ValueError, match="covers 64 tokens, got a sequence of 65"):
        model(ids)
    with pytest.raises(NotImplementedError, match="has four axes"):
        model(ids[:, :4], attention_mask=torch.zeros(1, 1, 4, 4))
    model.set_attn_implementation("sdpa")
    with pytest.raises(ValueError, match="would ignore"):
        model(ids)
    assert_close(swap_attention(model)(ids).logits, eager(ids).logits)


@torch.no_grad()
def test_a_bounded_cache_serves_only_its_own_pattern():
    model, ids = streaming_llama(), torch.randint(2, 50, (1, 60))
    cache = model(ids)[CACHE]
    with pytest.raises(ValueError, match="forgets tokens that this model sees"):
        swap_attention(model)(ids, **{CACHE: cache})
    assert cache.get_seq_length() == 60


def test_a_model_with_a_pattern_compiles_whole():
    model, inputs = streaming_llama(), batch("cpu")
    inputs = {name: torch.cat([x, x[:, -1:].expand(-1, 18)], dim=1) for name, x in inputs.items()}
    compiled = torch.compile(model, fullgraph=True, backend="eager")
    assert_close(compiled(**inputs, use_cache=False).logits, model(**inputs).logits)
