"""The block's parameters, formula and cache."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor, nn
from torch.nn.functional import gelu, relu, silu

from ...checks import check_block, check_choice, check_count, check_probability
from ...layers.cache import KVCache, atomic
from ...layers.checks import check_tokens, refusal
from ...layers.fusing import is_plain
from ...ops.rotary import rotary_embedding
from ...ops.tensors import accumulator_dtype, device_kind
from ..recorded import Recorded
from .heads import Mixer, project_and_mix
from .inputs import read_mask, read_positions
from .policies import POLICIES, Recomputed
from .rows import Rows, in_chunks

_ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "gelu": gelu,
    "gelu_new": partial(gelu, approximate="tanh"),
    "relu": relu,
    "silu": silu,
    "swish": silu,
    "quick_gelu": lambda x: x * torch.sigmoid(1.702 * x),
}

# Each chunk reads the weights and updates their gradients. With fewer
# tokens than this, or more chunks, that costs time and saves next to no memory.
_LEAST_TOKENS = {"cpu": 1024, "cuda": 4096}
_MOST_CHUNKS = 32

# The gradients of q, k and v are found for one group of heads at a time.
_HEAD_GROUPS = 4

# Its output is kept under every policy: that takes O(N) memory and saves O(N²) time.
_ATTENTION = (torch.ops.attentiongrid.attention.default,)

_BEFORE_ATTENTION = {"attn_norm": nn.LayerNorm} | {f"{x}_proj": nn.Linear for x in "qkv"}
_AFTER_ATTENTION = {
    "out_proj": nn.Linear,
    "ffn_norm": nn.LayerNorm,
    "fc_in": nn.Linear,
    "fc_out": nn.Linear,
}


class BlockwiseParallel(Recorded):
    """The block of Liu and Abbeel's blockwise parallel transformer, which trains in little memory.

    It holds neither its attention scores nor its whole feed-forward activation. In the names of its
    submodules, with `a = attn_norm(x)`, it computes:

        h = x + out_proj(attention(rope(q_proj(a)), rope(k_proj(a)), v_proj(a)))
        y = h + fc_out(activation(fc_in(ffn_norm(h))))

    Memory is linear in the length, and time is quadratic.

    Args:
        q_chunk_size: A chunk holds a multiple of this many tokens of the batch. It also holds at
            least 1,024 of them (4,096 on CUDA) and at least 1/32, since smaller chunks would cost
            time and save little.
        k_chunk_size: It has no effect, since the attention kernel chooses its own tiles.
        hidden_size: The width `C` of a token.
        num_heads: The number of heads, a divisor of `C`.
        rotary_dim: How many leading channels of a head are rotated, in interleaved pairs with base
            10000. With None all are.
        intermediate_size: The width of the feed-forward activation.
        layer_norm_epsilon: The epsilon of both layer norms.
        activation_function: `"gelu"`, its tanh form `"gelu_new"`, `"quick_gelu"`, `"relu"`, or
            `"silu"`, which is also called `"swish"`.
        attn_pdrop: The probability of dropping an attention weight.
        resid_pdrop: The probability of dropping an output of `out_proj` or `fc_out`.
        max_position_embeddings: The number of slots in the cache. It does not limit a call without
            one.
        dtype: The dtype of the parameters, to which the input is converted.
        causal: Whether each token sees only itself and earlier tokens.
        policy: What is kept for the backward pass, by the name of JAX's policy:
            `"nothing_saveable"`, `"dots_saveable"`, `"dots_with_no_batch_dims_saveable"` or
            `"everything_saveable"`.
        prevent_cse: It has no effect outside JAX.
        float32_logits: Whether 16-bit queries, keys and values are converted to float32. The logits
            are summed in float32 either way.

    Examples:
        >>> sizes = dict(hidden_size=16, num_heads=2, rotary_dim=4, intermediate_size=64)
        >>> block = ag.BlockwiseParallel(q_chunk_size=64, k_chunk_size=64, **sizes)
        >>> block(torch.randn(2, 5, 16)).shape
        torch.Size([2, 5, 16])
    """

    def __init__(
        self,
        q_chunk_size: int,
        k_chunk_size: int,
        hidden_size: int,
        num_heads: int,
        rotary_dim: int | None,
        intermediate_size: int,
        layer_norm_epsilon: float = 1e-5,
        activation_function: str = "gelu",
        attn_pdrop: float = 0.0,
        resid_pdrop: float = 0.0,
        max_position_embeddings: int = 1024,
        dtype: torch.dtype = torch.float32,
        causal: bool = True,
        policy: str = "nothing_saveable",
        prevent_cse: bool = False,
        float32_logits: bool = False,
    ) -> None:
        super().__init__()
        self.q_chunk_size = check_count(self, "q_chunk_size", q_chunk_size)
        self.k_chunk_size = check_count(self, "k_chunk_size", k_chunk_size)
        self.head_dim, self.rotary_dim = check_block(
            self, hidden_size, num_heads, rotary_dim, layer_norm_epsilon
        )
        self.hidden_size, self.num_heads = hidden_size, num_heads
        self.intermediate_size = check_count(self, "intermediate_size", intermediate_size)
        check_choice(self, "activation_function", activation_function, _ACTIVATIONS)
        check_choice(self, "policy", policy, POLICIES)
        if not (isinstance(dtype, torch.dtype) and dtype.is_floating_point):
            raise refusal(self, "dtype", repr(dtype), "a floating-point torch.dtype")
        self.activation_function, self.policy = activation_function, policy
        self.attn_pdrop = check_probability(self, "attn_pdrop", attn_pdrop)
        self.resid_pdrop = check_probability(self, "resid_pdrop", resid_pdrop)
        self.max_position_embeddings = check_count(
            self, "max_position_embeddings", max_position_embeddings
        )
        self.causal, self.prevent_cse, self.float32_logits = causal, prevent_cse, float32_logits
        self.cache: KVCache | None = None

        self.attn_norm = nn.LayerNorm(hidden_size, layer_norm_epsilon, dtype=dtype)
        self.q_proj, self.k_proj, self.v_proj, self.out_proj = (
            nn.Linear(hidden_size, hidden_size, bias=False, dtype=dtype) for _ in range(4)
        )
        self.ffn_norm = nn.LayerNorm(hidden_size, layer_norm_epsilon, dtype=dtype)
        self.fc_in = nn.Linear(hidden_size, intermediate_size, dtype=dtype)
        self.fc_out = nn.Linear(intermediate_size, hidden_size, dtype=dtype)

    def forward(
        self,
        hidden_states: Tensor,
        attention_mask: Tensor | None = None,
        position_ids: Tensor | None = None,
        deterministic: bool = True,
        init_cache: bool = False,
    ) -> Tensor:
        """Applies the block.

        Args:
            hidden_states: The tokens, `[B, N, C]`.
            attention_mask: `[B, K]`, `[B, 1, 1, K]` or `[B, 1, N, K]`, over 0 where a key is
                visible. `K` is `N`. With a cache it may also be the number of its slots, in use or
                in all.
            position_ids: Integers `[1 or B, N]`. By default they count the slots, padding included,
                on from the cache.
            deterministic: False turns dropout on, unless the block is in evaluation mode.
            init_cache: True starts a cache with this input. Later calls add to it, until
                `clear_cache()`.

        Returns:
            The output, `[B, N, C]`.
        """
        check_tokens(self, "hidden_states", hidden_states, self.hidden_size)
        if not hidden_states.is_floating_point():
            raise refusal(self, "hidden_states", hidden_states.dtype, "a floating-point dtype")
        dtypes = [y.dtype for y in self.parameters() if y.is_floating_point()]
        x = hidden_states.to(dtypes[0]) if dtypes else hidden_states
        batch, length, _ = x.shape
        cache = KVCache(self.max_position_embeddings) if init_cache else self.cache
        past, slots = (0, None) if cache is None else (len(cache), self.max_position_embeddings)
        if slots is not None and past + length > slots:
            limit = f"at most max_position_embeddings={slots}"
            raise refusal(self, "the number of cached positions", past + length, limit)
        visible = read_mask(self, attention_mask, x, past, slots)
        positions = read_positions(self, position_ids, x, past)
        drops = self.training and not deterministic

        tokens, least = batch * length, _LEAST_TOKENS[device_kind(x)]
        step = max(least, -(-tokens // _MOST_CHUNKS))
        step = -(-step // self.q_chunk_size) * self.q_chunk_size
        # Dropout depends on the groups, so they do not depend on the chunk size or the policy.
        long = tokens > least
        group = -(-self.num_heads // _HEAD_GROUPS) if long else self.num_heads
        dropout = self.attn_pdrop if drops else 0.0
        mixer = Mixer(batch, self.num_heads, group, self.causal, dropout, visible)
        # A compiler plans the memory itself, and needs to see each operator.
        lean = long and self.policy == "nothing_saveable" and not torch.compiler.is_compiling()
        saves_memory = long or torch.is_grad_enabled()

        flat = x.reshape(1, tokens, self.hidden_size)
        rest = partial(self._after_attention, x, drops, saves_memory, lean, step)
        if cache is not None:
            with atomic(cache):
                y = rest(self._attend_cached(x, positions, mixer, cache))
            self.cache = cache
            return y
        if not (saves_memory and self._are_plain(_BEFORE_ATTENTION)):
            mixed = self._attend(x, positions, mixer)
        elif lean:
            positions = positions.expand(batch, length).reshape(1, tokens)
            mixed = project_and_mix(Rows(self, self._project, step, x), mixer, flat, positions)
        else:
            mixed = Recomputed(self, self._attend, self.policy, _ATTENTION)(x, positions, mixer)
        return rest(mixed)

    def _after_attention(
        self, x: Tensor, drops: bool, saves_memory: bool, lean: bool, step: int, mixed: Tensor
    ) -> Tensor:
        """`_finish`, in chunks of `step` tokens if that saves memory."""
        batch, length, _ = x.shape
        tokens = batch * length
        flat = x.reshape(1, tokens, self.hidden_size)
        # The flags are drawn for all tokens at once, so that they do not depend on the chunks.
        flags = 2 * self.hidden_size if drops and self.resid_pdrop else 0
        kept = x.new_empty(1, tokens, flags, dtype=torch.bool)
        kept = kept.bernoulli_(1 - self.resid_pdrop) if flags else kept
        if not (saves_memory and self._are_plain(_AFTER_ATTENTION)):
            return self._finish(x, mixed.reshape(x.shape), kept.view(batch, length, flags))[0]
        parts = flat, mixed.reshape(flat.shape), kept
        finish = Recomputed(self, self._finish, self.policy)
        if step >= tokens:
            (y,) = finish(*parts)
        elif lean:
            (y,) = in_chunks(Rows(self, self._finish, step, x), *parts)
        else:
            chunks = zip(*(part.split(step, 1) for part in parts), strict=True)
            y = torch.cat([finish(*chunk)[0] for chunk in chunks], 1)
        return y.view(x.shape)

    def clear_cache(self) -> None:
        """Frees the cache. Each later call stands alone again."""
        self.cache = None

    def extra_repr(self) -> str:
        return f"num_heads={self.num_heads}, causal={self.causal}, policy={self.policy}"

    def _are_plain(self, kinds: Mapping[str, type[nn.Module]]) -> bool:
        return all(is_plain(getattr(self, name), kind) for name, kind in kinds.items())

    def _project(self, x: Tensor, positions: Tensor) -> tuple[Tensor, ...]:
        """q, k and v, each of the shape of x."""
        normed = self.attn_norm(x)

        def project(projection: nn.Module, rotates: bool) -> Tensor:
            y = projection(normed)
            y = y.to(accumulator_dtype(y.dtype)) if self.float32_logits else y
            if not rotates:
                return y
            y = y.unflatten(2, (self.num_heads, self.head_dim)).transpose(1, 2)
            y = rotary_embedding(y, positions, rotary_dim=self.rotary_dim, interleaved=True)
            return y.transpose(1, 2).flatten(2)

        return project(self.q_proj, True), project(self.k_proj, True), project(self.v_proj, False)

    def _attend(self, x: Tensor, positions: Tensor, mixer: Mixer) -> Tensor:
        return mixer(*self._project(x, positions))

    def _attend_cached(self, x: Tensor, positions: Tensor, mixer: Mixer, cache: KVCache) -> Tensor:
        """A key that no query of its own call sees is padding, and stays hidden."""
        ((q, k, v),) = replace(mixer, group=self.num_heads).groups(*self._project(x, positions))
        (batch, length, _), past, visible = x.shape, len(cache), mixer.visible
        if visible is None:
            visible = x.new_ones(batch, 1, 1, length, dtype=torch.bool)
        k, v, _ = cache.append(k, v, seen=visible[..., visible.shape[3] - length :].any(2))
        if visible.shape[3] < past + length:
            earlier = cache["seen"][:, :, None, :past].expand(-1, -1, visible.shape[2], -1)
            visible = torch.cat([earlier, visible], 3)
        return replace(mixer, visible=visible).attend(q, k, v).transpose(1, 2).flatten(2)

    def _finish(self, x: Tensor, mixed: Tensor, kept: Tensor) -> tuple[Tensor]:
        """All that follows attention. `kept` is empty without dropout."""

        def dropped(y: Tensor, half: int) -> Tensor:
            if kept.shape[2] == 0:
                return y
            gain = 1 / (1 - self.resid_pdrop) if self.resid_pdrop < 1 else 0.0
            return y.where(kept.chunk(2, 2)[half], 0) * gain

        h = x + dropped(self.out_proj(mixed.to(x.dtype) if self.float32_logits else mixed), 0)
        activation = _ACTIVATIONS[self.activation_function]
        return (h + dropped(self.fc_out(activation(self.fc_in(self.ffn_norm(h)))), 1),)
