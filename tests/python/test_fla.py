"""The functions with flash-linear-attention's signatures, against the recurrence in float64."""

import pytest
import torch
from torch.nn.functional import softplus

from AttentionGrid import reference
from AttentionGrid.integrations import fla

T, H, HV, K, V = 21, 2, 4, 8, 6
DELTA = [fla.chunk_gated_delta_rule, fla.fused_recurrent_gated_delta_rule]
KDA = [fla.chunk_kda, fla.fused_recurrent_kda]
each_delta = pytest.mark.parametrize("function", DELTA + KDA)


def draw(function, batch=2, states=2):
    per_channel = function in (*KDA, fla.chunk_gla)
    inputs = {"q": torch.randn(batch, T, H, K), "k": torch.randn(batch, T, H, K) / 4}
    inputs |= {
        "v": torch.randn(batch, T, HV, V),
        "g": -torch.rand(batch, T, HV, *[K][:per_channel]),
    }
    inputs["initial_state"] = torch.randn(states, HV, K, V)
    return inputs | ({"beta": torch.rand(batch, T, HV)} if function in DELTA + KDA else {})


def formula(q, k, v, g, initial_state, beta=None, **options):
    q, k, v, g, beta = (None if x is None else x.transpose(1, 2) for x in (q, k, v, g, beta))
    out, state = reference.linear_attention(
        q, k, v, decay=g, beta=beta, state=initial_state, return_state=True, **options
    )
    return out.transpose(1, 2), state


@pytest.mark.parametrize("name", fla.__all__)
def test_packed_sequences_with_states(name):
    function, offsets = getattr(fla, name), torch.tensor([0, 5, 6, T])
    reference.assert_matches(
        lambda **x: function(**x, scale=0.4, output_final_state=True, cu_seqlens=offsets),
        lambda **x: formula(**x, scale=0.4, offsets=offsets),
        **draw(function, 1, 3),
    )
    assert function(**draw(function))[1] is None


@each_delta
@pytest.mark.parametrize("bounded", [False, True])
def test_gates_in_the_kernel(function, bounded):
    inputs = draw(function)
    shape = inputs["g"].shape[2:]
    inputs |= {"A_log": torch.randn(HV), "dt_bias": torch.randn(shape.numel())}
    flags = "use_gate_in_kernel use_beta_sigmoid_in_kernel use_qk_l2norm_in_kernel allow_neg_eigval"
    options = dict.fromkeys([*flags.split(), "output_final_state", "state_v_first"], True)
    if bounded and function in KDA:
        options["lower_bound"] = -5.0

    def ours(initial_state, **x):
        out, state = function(**x, initial_state=initial_state.mT, **options)
        return out, state.mT

    def expected(g, beta, A_log, dt_bias, **x):
        rate, g = A_log.exp().view(HV, *[1] * (len(shape) - 1)), g + dt_bias.view(shape)
        g = -5 * (rate * g).sigmoid() if "lower_bound" in options else -rate * softplus(g)
        return formula(**x, g=g, beta=2 * beta.sigmoid(), normalize_qk=True)

    reference.assert_matches(ours, expected, **inputs)


def test_other_ways_to_give_a_decay():
    inputs, gamma, gk = draw(fla.chunk_simple_gla), -torch.rand(HV), -torch.rand(2, T, HV, K)
    out, _ = fla.chunk_simple_gla(**inputs | {"g": None}, g_gamma=gamma)
    torch.testing.assert_close(out, formula(**inputs | {"g": gamma.expand(2, T, HV)})[0])
    out, _ = fla.fused_recurrent_gated_delta_rule(**inputs, gk=gk)
    both = {"g": gk + inputs["g"][..., None], "beta": torch.ones(2, T, HV)}
    torch.testing.assert_close(out, formula(**inputs | both)[0])


@pytest.mark.parametrize(
    ("function", "name", "value"),
    [
        (fla.chunk_gated_delta_rule, "cp_context", object()),
        (fla.chunk_gated_delta_rule, "head_first", True),
        (fla.chunk_gated_delta_rule, "allow_neg_eigval", True),
        (fla.chunk_gated_delta_rule, "cu_seqlens", torch.tensor([0, T])),
        (fla.chunk_gated_delta_rule, "g", torch.zeros(2, T, HV, K)),
        (fla.fused_recurrent_gated_delta_rule, "gv", torch.zeros(2, T, HV, V)),
        (fla.chunk_kda, "A_log", torch.zeros(HV)),
        (fla.chunk_kda, "reverse", True),
        (fla.chunk_gla, "return_intermediate_states", True),
        (fla.chunk_simple_gla, "g_gamma", torch.zeros(HV)),
    ],
)
def test_what_cannot_be_applied_is_refused(function, name, value):
    errors = NotImplementedError, TypeError, ValueError
    with pytest.raises(errors, match=rf"^{function.__name__}: .*\b{name}\b"):
        function(**draw(function) | {name: value})
