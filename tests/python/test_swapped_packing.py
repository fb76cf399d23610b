"""Packed documents in the latent, top-k and linear families, however they are marked."""

import copy
import pickle

import pytest
import torch
import transformers as hf
from torch.nn import functional as F

import AttentionGrid as ag
from AttentionGrid.integrations.transformers.layers import families
from swapped_families import assert_near, each_family, pair
from transformers_support import CACHE, enable_checkpointing
from world import World

ROW, BATCH = [[9, 1, 2, 9]], [[3, 9], [9, 2, 1]]
OFFSETS = ("cu_seq_lens_q", "cu_seq_lens_k")
MARKINGS = [
    *((ROW, names) for names in (["position_ids"], OFFSETS, ["seq_idx"])),
    (ROW, ["position_ids", "seq_idx", *OFFSETS]),
    *((BATCH, names) for names in (["position_ids"], ["seq_idx"])),
]


def packed(rows, names=("position_ids",)):
    """The keywords of a call, for documents of these lengths in each row."""
    ids = torch.randint(10, 90, (len(rows), sum(rows[0])), generator=torch.manual_seed(0))
    positions = torch.stack([torch.cat([torch.arange(n) for n in row]) for row in rows])
    marks = {"position_ids": positions, "seq_idx": (positions == 0).cumsum(1).int() - 1}
    marks |= dict.fromkeys(OFFSETS, F.pad(torch.tensor(rows[0]).cumsum(0), (1, 0)).int())
    return {"input_ids": ids} | {name: marks[name] for name in names}


def alone(model, rows):
    ids = packed(rows)["input_ids"]
    documents = ids.flatten().split([n for row in rows for n in row])
    logits = [model(x[None], use_cache=False).logits[0] for x in documents]
    return torch.cat(logits).unflatten(0, ids.shape)


def gradients(model, logits):
    model.zero_grad()
    logits.sin().sum().backward()
    return {name: x.grad for name, x in model.named_parameters() if x.grad is not None}


def noise_floor(grads):
    return 1e-3 * max(x.abs().max().item() for x in grads.values())


@each_family(
    families.ALL - {"liquid_codec"},  # It takes no text.
    *("deepseek_v32", "qwen3_next", "mamba", "youtu"),
)
def test_each_document_equals_itself_alone(family):
    ours, eager = pair(family)
    for rows in (ROW, BATCH):
        expected = alone(eager.train(), rows)
        expected_gradients = gradients(eager, expected)
        floor = noise_floor(expected_gradients)
        for names in (names for marked, names in MARKINGS if marked is rows):
            logits = ours.train()(**packed(rows, names)).logits
            assert_near(logits, expected, f"{rows} by {names}")
            found = gradients(ours, logits)
            for name, grad in expected_gradients.items():
                assert_near(found[name], grad, f"{name} of {rows} by {names}", floor)
            with torch.no_grad():
                out = ours.eval()(**packed(rows, names), use_cache=True)
            assert_near(out.logits, expected, f"{rows} by {names} in inference")
            assert out.get(CACHE) is None


@each_family(["qwen3_next", "jamba"], "qwen3_next", "jamba")
def test_checkpointed_layers_and_copies_keep_them_apart(family):
    ours, eager = pair(family)
    ours = pickle.loads(pickle.dumps(copy.deepcopy(ours)))
    enable_checkpointing(ours.train())
    found = gradients(ours, ours.forward(**packed(BATCH)).logits)  # As PEFT calls it.
    for name, grad in gradients(eager, alone(eager, BATCH)).items():
        assert_near(found[name], grad, name)


@each_family(["qwen3_next", "deepseek_v32"], "qwen3_next", "deepseek_v32")
@pytest.mark.parametrize("implementation", ["attentiongrid", "sdpa"])
@torch.no_grad()
def test_marks_beside_padding_or_positions_that_run_on(family, implementation):
    ours, eager = pair(family)
    ours.set_attn_implementation(implementation)  # `sdpa` is what it returns to on a GPU.
    for rows in (ROW, BATCH):
        given, expected = packed(rows, ["seq_idx"]), alone(eager, rows)
        mask, positions = torch.ones_like(given["input_ids"]), torch.arange(sum(rows[0]))[None]
        assert_near(ours(**packed(rows), attention_mask=mask).logits, expected)
        assert_near(ours(**given, position_ids=positions).logits, expected)
        mask[0, -1] = 0
        assert_near(ours(**given, attention_mask=mask).logits[mask == 1], expected[mask == 1])


def test_a_mask_of_the_documents_leaves_the_linear_layers_to_the_positions():
    ours, eager = pair("qwen3_next")
    ids = packed(BATCH, ["seq_idx"])["seq_idx"]
    mask = (ids[:, None, :, None] == ids[:, None, None]).tril()
    assert_near(ours(**packed(BATCH), attention_mask=mask).logits, alone(eager, BATCH))
    with pytest.raises(NotImplementedError, match="apart beside a prepared mask"):
        pair("jamba")[0](**packed(BATCH), attention_mask=mask)


def test_one_row_takes_one_pass_through_an_indexer():
    ours, _ = pair("deepseek_v32")
    with ag.report() as report:
        ours(**packed(ROW))
    assert report.calls["attention"] == ours.config.num_hidden_layers


def test_documents_that_run_one_by_one_return_every_output():
    ours, eager = pair("jamba")
    given, options = packed(ROW), {"output_hidden_states": True, "output_router_logits": True}
    out = ours(**given, **options)
    last = eager(given["input_ids"][:, -9:], **options)
    for whole, part in zip(out.hidden_states, last.hidden_states, strict=True):
        assert_near(whole[:, -9:], part)
    assert_near(out.router_logits[0][-9:], last.router_logits[0])
    assert_near(ours(**given, return_dict=False)[0], out.logits)
    with pytest.raises(NotImplementedError, match="cannot then take output_attentions"):
        ours(**given, output_attentions=True)


@pytest.mark.slow
def test_the_n_gram_layers_of_qwen4():
    config = copy.deepcopy(pair("qwen4_exp")[1].config)
    config.ple_layer_ids, config.ngram_vocab_size_base = [1], 50
    eager = hf.AutoModelForCausalLM.from_config(config, attn_implementation="eager").eval()
    torch.nn.init.normal_(eager.model.layers[0].ple.conv1d.weight)
    ours = ag.swap_attention(copy.deepcopy(eager))
    assert_near(ours(**packed(ROW, OFFSETS)).logits, alone(eager, ROW))


@pytest.mark.parametrize("family", ["qwen3_next", "mamba"])
def test_a_cache_is_refused(family):
    ours, _ = pair(family)
    with pytest.raises(NotImplementedError, match="cannot keep packed documents apart in a cache"):
        ours(**packed(ROW), **{CACHE: hf.DynamicCache(config=ours.config)})


def test_a_graph_keeps_them_apart_or_raises():
    ours, eager = pair("youtu")
    compiled = torch.compile(ours, backend="eager", fullgraph=True)
    assert_near(compiled(**packed(ROW), use_cache=False).logits, alone(eager, ROW))
    ours, eager = pair("mamba")
    compiled = torch.compile(ours, backend="eager", fullgraph=True)
    assert_near(compiled(**packed([[3]]), use_cache=False).logits, alone(eager, [[3]]))
    with pytest.raises(RuntimeError, match="apart in a compiled or exported graph"):
        compiled(**packed([[2, 1]]), use_cache=False)


def test_a_scan_that_is_called_by_itself_refuses_marks():
    layer = pair("jamba")[0].model.layers[0].mamba
    with pytest.raises(ValueError, match="packed sequences"):
        layer(torch.ones(1, 4, 32), seq_idx=torch.tensor([[0, 0, 1, 1]]))


def test_marks_of_another_length_are_refused():
    with pytest.raises(ValueError, match=r"seq_idx must have shape \[1, 4\], got \[1, 3\]"):
        pair("lfm2")[0](torch.ones(1, 4).long(), seq_idx=torch.tensor([[0, 0, 1]]))


def _sharded_step(family):
    from torch.distributed.fsdp import fully_shard

    ours, eager = pair(family)
    mesh = torch.distributed.init_device_mesh("cpu", (2,))
    layers = [x for x in ours.modules() if isinstance(x, hf.GradientCheckpointingLayer)]
    assert layers
    for module in (*layers, ours):
        fully_shard(module, mesh=mesh)
    batches = [BATCH, [[12]]]  # Four lengths of document on one rank, and one on the other.
    rank = torch.distributed.get_rank()
    logits = ours.train()(**packed(batches[rank])).logits
    expected = [alone(eager.train(), rows) for rows in batches]
    assert_near(logits, expected[rank])
    found, totals = gradients(ours, logits), gradients(eager, torch.cat(expected))
    for name, total in totals.items():
        assert_near(2 * found[name].full_tensor(), total, name, noise_floor(totals))


@pytest.fixture(scope="module")
def world():
    with World(2) as processes:
        yield processes


# The layers of Zamba share weights, and cannot be sharded one by one.
@each_family(families.ALL - {"liquid_codec", "zamba", "zamba2"}, "jamba", "mamba", "deepseek_v32")
def test_sharded_ranks_may_have_different_documents(world, family):
    world.run(_sharded_step, family)
