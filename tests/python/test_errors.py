"""Bad arguments raise an error that names the argument, what it should be and what it is."""

import pytest
import torch

import AttentionGrid
from AttentionGrid import attention, patterns

X = torch.zeros(1, 4, 5, 8)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"q": X[0]}, r"q must have shape \[B, H, Nq, D\], got \[4, 5, 8\]"),
        ({"q": torch.tensor(1.0)}, r"q must have shape .*, got \[\]"),
        ({"v": torch.tensor(1.0)}, r"v must have shape .*, got \[\]"),
        ({"q": X[None, None]}, "q must have fewer axes"),
        ({"q": X.long()}, "q must be float32 or .*, got int64"),
        ({"k": X.double()}, "k must be float32, got float64"),
        ({"k": X.cfloat()}, "k must be .*, got torch.complex64"),
        ({"k": X[:, :3], "v": X[:, :3]}, "k must have a number of heads that divides q's 4, got 3"),
        ({"v": torch.zeros(1, 4, 6, 8)}, r"v must have shape .*Nk=5.*, got \[1, 4, 6, 8\]"),
        ({"v": torch.zeros(1, 4, 5, 1025)}, "the head dimension of v must be between 0 and 1024"),
        ({"mask": torch.ones(5, 5)}, "mask must be bool, got float32"),
        ({"mask": torch.ones(5, 6).bool()}, r"mask must broadcast to .*, got \[5, 6\]"),
        ({"bias": torch.ones(5, 5).bool()}, "bias must be float32, got bool"),
        ({"relative_bias": torch.ones(4, 2)}, "relative_bias must have an odd number of columns"),
        ({"sinks": torch.ones(3)}, r"sinks must have shape \[H=4\], got \[3\]"),
        ({"alibi_slopes": torch.ones(4, requires_grad=True)}, "alibi_slopes must be constant"),
        ({"kv_lengths": torch.tensor([6])}, ".*kv_lengths must be between 0 and 5, got 6"),
        ({"dropout": 1.5}, "dropout must be between 0 and 1, got 1.5"),
        ({"softcap": 0}, "softcap must be positive and finite, got 0"),
        ({"scale": float("nan")}, "scale must be finite, got nan"),
        ({"pattern": patterns.padding(torch.ones(1, 4).bool())}, r".*key_mask.*got \[1, 4\]"),
    ],
)
def test_bad_values(arguments, message):
    with pytest.raises(ValueError, match=f"attention: {message}"):
        attention(**{"q": X, "k": X, "v": X} | arguments)


@pytest.mark.parametrize(
    "arguments",
    [{"q": None}, {"k": X.numpy()}, {"mask": [True]}, {"scale": "1"}, {"pattern": X > 0}],
    ids=lambda arguments: next(iter(arguments)),
)
def test_bad_types(arguments):
    (name,) = arguments
    with pytest.raises((TypeError, RuntimeError), match=f"attention.*[ ']{name}[ ']"):
        attention(**{"q": X, "k": X, "v": X} | arguments)


def test_tensors_on_two_devices(device):
    if device.type == "cpu":
        pytest.skip("needs a second device")
    with pytest.raises(ValueError, match="k must be on cuda:0, got cpu"):
        attention(X.to(device), X, X)


def test_an_additive_mask_is_not_taken_for_flags():
    with pytest.raises(TypeError, match="padding: key_mask must be a boolean or integer tensor"):
        patterns.padding(torch.zeros(1, 5))


def test_an_unknown_instruction_set():
    with pytest.raises(ValueError, match="sse9"):
        AttentionGrid.use_isa("sse9")
