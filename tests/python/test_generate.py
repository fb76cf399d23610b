from concurrent.futures import ThreadPoolExecutor
from threading import Event

import pytest
import torch
from torch.testing import assert_close

import AttentionGrid as ag
from AttentionGrid.utils import pad_batch


class Bigrams(ag.AbstractTransformer):
    """Row i of the table holds the probabilities of the token after i."""

    causal, max_seq_len = True, 4

    def __init__(self, table):
        super().__init__()
        self.table = table

    def hidden_states(self, ids, mask=None):
        return self.table[ids].clamp(min=1e-30).log()

    def projection(self):
        return torch.eye(len(self.table)), None


def generate(table, *arguments, **options):
    model = ag.AutoregressiveWrapper(Bigrams(table), pad_value=-7)
    return model.generate(*arguments, use_cache=False, **options)


@pytest.mark.parametrize(
    ("options", "weights"),
    [
        ({}, [1, 4, 2, 3]),
        ({"temperature": 0.5}, [1, 16, 4, 9]),
        ({"temperature": 0}, [0, 1, 0, 0]),
        ({"temperature": 1e-37}, [0, 1, 0, 0]),
        ({"top_k": 2}, [0, 4, 0, 3]),
        ({"top_k": 99}, [1, 4, 2, 3]),
        ({"top_p": 0.75}, [0, 4, 2, 3]),
        ({"top_p": 1e-9}, [0, 1, 0, 0]),
        ({"top_k": 3, "top_p": 0.75}, [0, 4, 0, 3]),
    ],
)
@pytest.mark.usefixtures("on_device")
def test_tokens_come_with_their_probabilities(options, weights):
    table = torch.tensor([0.1, 0.4, 0.2, 0.3]).expand(4, 4)
    counts = generate(table, torch.zeros(20000, 1).long(), 1, **options)[:, 0].bincount(minlength=4)
    assert_close(counts / 20000, torch.tensor(weights) / sum(weights), rtol=0.08, atol=0)


@pytest.mark.usefixtures("on_device")
def test_padding_follows_the_end_and_the_last_end_stops():
    count_up = torch.eye(6).roll(1, 1)
    assert generate(count_up, torch.tensor([[3], [1]]), 9, 4).tolist() == [[4, -7, -7], [2, 3, 4]]
    assert generate(count_up, torch.tensor([[3], [0]]), 9, [4, 2]).tolist() == [[4, -7], [1, 2]]
    assert generate(count_up, torch.tensor([4]), 7).tolist() == [5, 0, 1, 2, 3, 4, 5]
    assert generate(count_up, torch.tensor([[4]]), 0).shape == (1, 0)


@pytest.mark.parametrize("options", [{}, {"rotary_pos_emb": True}, {"alibi_pos_bias": True}])
def test_ragged_prompts_continue_as_they_do_alone(options, device):
    layers = ag.Decoder(16, 2, 2, True, attn_dim_head=8, attn_dropout=0.5, **options)
    net = ag.TransformerWrapper(num_tokens=50, max_seq_len=10, attn_layers=layers)
    model = ag.AutoregressiveWrapper(net).to(device)
    layers.layers[0].eval()
    rows = [torch.randint(50, (n,), device=device) for n in (2, 6, 1)]
    context = torch.randn(3, 4, 16, device=device)
    ids, mask = pad_batch(rows)
    together = model.generate(ids, 12, temperature=0, mask=mask, context=context)
    for row, own, expected in zip(rows, context, together, strict=True):
        alone = model.generate(row, 12, temperature=0, context=own[None], use_cache=False)
        assert torch.equal(alone, expected)
    assert [block.training for block in layers.layers] == [False, True]


@pytest.mark.parametrize("same_wrapper", [False, True])
def test_a_thread_that_ends_first_leaves_dropout_off_for_the_other(same_wrapper):
    layers = ag.Decoder(16, 1, 2, residual_dropout=0.5)
    net = ag.TransformerWrapper(num_tokens=50, max_seq_len=40, attn_layers=layers)
    first = ag.AutoregressiveWrapper(net)
    second = first if same_wrapper else ag.AutoregressiveWrapper(net)
    prompt = torch.tensor([1, 2])
    expected = second.generate(prompt, 30, temperature=0)
    first_began, second_began, first_ended = Event(), Event(), Event()

    def meet(*_):
        began, awaited = (second_began, first_ended)
        if not first_began.is_set():
            began, awaited = first_began, second_began
        began.set()
        assert awaited.wait(120)

    layers.register_forward_pre_hook(meet)
    with ThreadPoolExecutor(1) as pool:
        short = pool.submit(first.generate, prompt, 1)
        short.add_done_callback(lambda _: first_ended.set())
        assert first_began.wait(120)
        assert torch.equal(second.generate(prompt, 30, temperature=0), expected)
        short.result()
    assert all(x.training for model in (first, second) for x in model.modules())


def test_a_layer_hears_that_training_goes_on():
    class Merging(torch.nn.Identity):
        def train(self, mode=True):
            self.merged = not mode
            return super().train(mode)

    model = ag.AutoregressiveWrapper(Bigrams(torch.eye(2)))
    model.net.adapter = Merging()
    model.generate(torch.tensor([1]), 1, use_cache=False)
    assert not model.net.adapter.merged


@pytest.mark.usefixtures("on_device")
def test_a_cached_step_reads_one_token():
    net = ag.TransformerWrapper(num_tokens=5, max_seq_len=6, attn_layers=ag.Decoder(8, 1, 1))
    lengths = []
    net.attn_layers.register_forward_hook(lambda _, x, out: lengths.append(out.shape[1]))
    ag.AutoregressiveWrapper(net).generate(torch.zeros(3).long(), 6)
    assert lengths == [3, 1, 1, 1, 6, 6]


@pytest.mark.parametrize(
    ("prompt", "options", "message"),
    [
        ([1], {"temperature": -1}, "temperature is -1"),
        ([1], {"top_k": 0}, "top_k is 0"),
        ([1], {"top_p": 1.5}, "top_p is 1.5"),
        ([1], {"mask": torch.tensor([False])}, "a prompt has no token"),
        ([1.0], {}, "prompt is torch.float32"),
    ],
)
def test_bad_arguments_are_named(prompt, options, message):
    with pytest.raises(ValueError, match=message):
        generate(torch.eye(2), torch.tensor(prompt), 3, **options)


def test_a_list_is_no_prompt():
    with pytest.raises(TypeError, match="prompt is a list; expected a tensor"):
        generate(torch.eye(2), [1], 3)


def test_an_encoder_is_no_language_model():
    net = ag.TransformerWrapper(num_tokens=5, max_seq_len=6, attn_layers=ag.Encoder(8, 1, 1))
    with pytest.raises(ValueError, match="net is not causal"):
        ag.AutoregressiveWrapper(net)
