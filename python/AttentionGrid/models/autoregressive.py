"""A causal transformer as a language model: its loss, and generation."""

from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import cross_entropy, pad

from ..checks import check_count
from ..layers.cache import check_kv_dtype, kv_dtype_keyword
from ..layers.checks import check_kind
from ..layers.fusing import is_plain
from ..layers.packing import find_documents
from ..ops.loss import linear_cross_entropy
from ..ops.tensors import accumulator_dtype
from .base import AbstractTransformer
from .evaluating import evaluating
from .recorded import Recorded
from .sampling import Sampler
from .transformer import check_ids

_ABOUT_THE_CONTEXT = ("context", "context_mask")


def _mean_cross_entropy(logits: Tensor, targets: Tensor, ignore_index: int) -> Tensor:
    """What `linear_cross_entropy` gives, from whole logits."""
    logits = logits.flatten(0, 1).to(accumulator_dtype(logits.dtype))
    total = cross_entropy(logits, targets.flatten(), ignore_index=ignore_index, reduction="sum")
    return total / (targets != ignore_index).sum().clamp(min=1)


class AutoregressiveWrapper(Recorded):
    """A language model: it trains `net` to predict each next token, and generates from it.

    Args:
        net: A [`TransformerWrapper`][AttentionGrid.TransformerWrapper] around a
            [`Decoder`][AttentionGrid.Decoder], or a causal transformer of your own.
        ignore_index: An id that is never a target. As an input it is read as `pad_value`.
        pad_value: The id that stands in for `ignore_index`, and that `generate` puts after
            `eos_token`.

    Examples:
        >>> decoder = ag.Decoder(16, depth=1, heads=2)
        >>> net = ag.TransformerWrapper(num_tokens=50, max_seq_len=8, attn_layers=decoder)
        >>> model, ids = ag.AutoregressiveWrapper(net), torch.tensor([[1, 2, 3, 4]])
        >>> model(ids).backward()
        >>> model.generate(ids, 3, top_k=5).shape
        torch.Size([1, 3])
    """

    def __init__(
        self, net: AbstractTransformer, ignore_index: int = -100, pad_value: int = 0
    ) -> None:
        super().__init__()
        expected = "an AbstractTransformer, such as TransformerWrapper"
        check_kind(self, "net", net, AbstractTransformer, expected)
        if not net.causal:
            raise ValueError(
                "AutoregressiveWrapper: net is not causal, so it would see its targets; "
                "expected one around a Decoder"
            )
        self.net, self.ignore_index, self.pad_value = net, ignore_index, pad_value

    @property
    def max_seq_len(self) -> int:
        """The most tokens that the net sees at once."""
        return self.net.max_seq_len

    def forward(self, ids: Tensor, mask: Tensor | None = None, **options: Any) -> Tensor:
        """Computes the mean cross entropy of each token given the earlier ones.

        With a plain `nn.Linear` head it uses
        [`linear_cross_entropy`][AttentionGrid.linear_cross_entropy], and so never holds all the
        logits.

        Args:
            ids: Integers `[B, N]`. `N` may be `max_seq_len + 1`, unless a keyword such as `pattern`
                describes the tokens.
            mask: Booleans `[B, N]`, False for padding.
            **options: The keywords of `net`. The first token of a packed document is no target, nor
                is one whose entry in `positions` is 0.

        Returns:
            The loss in nats, a scalar. It is 0 if there is no target.
        """
        check_ids(self, "ids", ids, mask)
        targets = ids[:, 1:].long()
        if mask is not None:
            targets = targets.where(mask[:, 1:] & mask[:, :-1], self.ignore_index)
        inputs = ids.where(ids != self.ignore_index, self.pad_value)
        net = self.net
        plain = is_plain(net, AbstractTransformer)
        run = net.hidden_states if plain else net
        if all(x is None or name in _ABOUT_THE_CONTEXT for name, x in options.items()):
            out = run(inputs[:, :-1], None if mask is None else mask[:, :-1], **options)
        else:
            # The other options describe all N tokens.
            out = run(inputs, mask, **options)[:, :-1]
        if (positions := options.get("positions")) is not None:
            targets = targets.where(positions[:, 1:] != 0, self.ignore_index)
        if (documents := find_documents(self, options.get("pattern"), mask, ids)) is not None:
            targets = targets.where(documents.ids.diff() == 0, self.ignore_index)
        if not plain:
            return _mean_cross_entropy(out, targets, self.ignore_index)
        if (head := net._unfused_head()) is not None:
            return _mean_cross_entropy(head(out), targets, self.ignore_index)
        weight, bias = net.projection()
        return linear_cross_entropy(out, weight, targets, bias, ignore_index=self.ignore_index)

    @torch.no_grad()
    def generate(
        self,
        prompt: Tensor,
        seq_len: int,
        eos_token: int | Sequence[int] | None = None,
        temperature: float = 1.0,
        top_k: int | None = None,
        top_p: float | None = None,
        *,
        mask: Tensor | None = None,
        context: Tensor | None = None,
        context_mask: Tensor | None = None,
        use_cache: bool = True,
        kv_dtype: torch.dtype | None = None,
        generator: torch.Generator | None = None,
    ) -> Tensor:
        """Continues each prompt, in evaluation mode and without gradients.

        The net sees the last `max_seq_len` tokens. Once there are more, every step is a whole pass
        over them, unless the net has no position embedding and the windows of its layers add up to
        less than `max_seq_len`. The cache then gives the same logits, and serves for any length.

        Args:
            prompt: Integers `[B, N]`, or `[N]` for a result without a batch axis.
            seq_len: The number of tokens to generate.
            eos_token: An id, or several, that end a sequence. `pad_value` follows it.
            temperature: What divides the logits. With 0 the likeliest token is taken.
            top_k: If given, only this many of the likeliest tokens are kept.
            top_p: If given, only the fewest of those whose probabilities add up to more than this
                are kept.
            mask: Booleans in the shape of `prompt`, False for padding on either side.
            context: The tokens `[B, M, C]` that cross attention reads.
            context_mask: Booleans `[B, M]`, False for the padding of `context`.
            use_cache: With False every step is a whole pass, which serves a layer that has no
                cache.
            kv_dtype: With `torch.int8`, the cache is kept in int8.
            generator: The source of the random draws.

        Returns:
            The new tokens, `[B, seq_len]`, or fewer once every sequence has ended.
        """
        sample = Sampler(temperature, top_k, top_p, generator)
        check_count(self, "seq_len", seq_len, least=0)
        if check_kv_dtype(self, kv_dtype) is not None and not use_cache:
            raise ValueError("generate: got kv_dtype; expected none with use_cache=False")
        ids, mask = self._aligned_at_the_end(prompt, mask)
        options = {} if context is None else {"context": context}
        options |= {} if context_mask is None else {"context_mask": context_mask}
        ended = ids.new_zeros(len(ids), 1, dtype=torch.bool)
        ends = None if eos_token is None else torch.as_tensor(eos_token, device=ids.device)
        new: list[Tensor] = []
        with evaluating(self):
            steps = self._logits(ids, mask, new, use_cache, kv_dtype, options)
            for _ in range(seq_len):
                token = sample(next(steps))
                # An ended sequence is fed valid tokens, whatever pad_value is.
                new.append(token)
                if ends is not None and (ended := ended | torch.isin(token, ends)).all():
                    break
        out = torch.cat([ids[:, :0], *new], 1)
        if ends is not None:
            is_end = torch.isin(out, ends)
            out = out.where(is_end.cumsum(1) - is_end.long() == 0, self.pad_value)
        return out[0] if prompt.ndim == 1 else out

    def _aligned_at_the_end(
        self, prompt: Tensor, mask: Tensor | None
    ) -> tuple[Tensor, Tensor | None]:
        expected = "a tensor, such as utils.pad_batch makes from prompts of different lengths"
        check_kind("generate", "prompt", prompt, Tensor, expected)
        if prompt.ndim == 1:
            prompt, mask = prompt[None], None if mask is None else mask[None]
        check_ids(self, "prompt", prompt, mask)
        if prompt.shape[1] == 0 or not (mask is None or mask.any(1).all()):
            raise ValueError("generate: a prompt has no token; expected at least one in each")
        if mask is None:
            return prompt.long(), None
        order = mask.byte().argsort(dim=1, stable=True)
        return prompt.long().gather(1, order), mask.gather(1, order)

    def _logits(
        self,
        ids: Tensor,
        mask: Tensor | None,
        new: list[Tensor],
        use_cache: bool,
        kv_dtype: torch.dtype | None,
        options: dict[str, Tensor],
    ) -> Iterator[Tensor]:
        """Those of the token after `ids` and `new`, to which the caller adds one at each step."""
        net, limit = self.net, self.max_seq_len
        plain = is_plain(net, AbstractTransformer)

        def last(tokens: Tensor, flags: Tensor | None, **cache: Any) -> Tensor:
            if not plain:
                return net(tokens, flags, **cache, **options)[:, -1]
            hidden = net.hidden_states(tokens, flags, **cache, **options)
            return net._apply_head(hidden[:, -1:].contiguous())[:, 0]

        slides = use_cache and plain and net._slides()
        if slides or (use_cache and ids.shape[1] < limit):
            cache = net.new_cache(**kv_dtype_keyword(kv_dtype))
            yield last(ids[:, -limit:], None if mask is None else mask[:, -limit:], cache=cache)
            while slides or ids.shape[1] + len(new) <= limit:
                yield last(new[-1], None, cache=cache)
            del cache
        while True:
            flags = None if mask is None else pad(mask, (0, len(new)), value=True)[:, -limit:]
            yield last(torch.cat([ids[:, -limit:], *new[-limit:]], 1)[:, -limit:], flags)
