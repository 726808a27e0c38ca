"""A cache that `generate` of `transformers` takes, and that has our backend run each pass.

So generation and scoring are the same code. Padding is never read: sequences that are padded alike
form a group, which has a `PackedCache` and passes of its own.
"""

import copy
import zlib
from collections import defaultdict
from collections.abc import Iterable, Iterator
from functools import partial, update_wrapper
from typing import Any, NoReturn, Self

import torch
import transformers
from torch import Tensor
from transformers.modeling_outputs import CausalLMOutputWithPast

from workers.backends.attention import parameters_of
from workers.backends.packed_cache import PackedCache
from workers.backends.transformers import TransformersBackend
from workers.backends.wrapping import Forward
from workers.errors import InputError

START_AGAIN = "call its reset(), or make a new one"


def _grouped(keys: Iterable[tuple[int, Any]]) -> dict[Any, list[int]]:
    groups = defaultdict(list)
    for number, key in keys:
        groups[key].append(number)
    return groups


def _checksums(tokens: Tensor, real: Tensor, before: Iterable[int]) -> list[int]:
    rows = tokens.long().where(real.bool(), -1).cpu().numpy()
    return [zlib.crc32(row.tobytes(), old) for row, old in zip(rows, before, strict=True)]


class GenerationCache(transformers.Cache):
    is_croppable = False

    def __init__(self, backend: TransformersBackend) -> None:
        super().__init__(layers=[])
        if not backend.step:
            raise InputError("this family reads its whole text for each token, and keeps no cache")
        self._backend, model = backend, backend.module
        for name, route in ("forward", _forward), ("generate", _generate):
            if getattr(own := getattr(model, name), "func", None) is not route:
                setattr(model, name, update_wrapper(partial(route, model, own), own, updated=()))
        self.reset()

    def reset(self) -> None:
        """Forget all tokens."""
        self._groups: list[tuple[list[int], PackedCache]] = []
        self._checksums: list[int] = []  # of each sequence's tokens
        self._length, self._is_reading = 0, False

    @property
    def nbytes(self) -> int:
        """The bytes that it holds for all sequences, without the fitted matrices."""
        return sum(cache.measured_bytes() for _, cache in self._groups)

    def get_seq_length(self, layer_idx: int = 0) -> int:
        """Return how many tokens it has been given, with padding and those that it dropped."""
        return self._length

    def batch_select_indices(self, indices: Tensor | list[int]) -> None:
        chosen = list(map(int, indices))
        self._checksums = [self._checksums[old] for old in chosen]
        groups, self._groups = self._groups, []
        for members, cache in groups:
            if heirs := [new for new, old in enumerate(chosen) if old in members]:
                cache.select([members.index(chosen[new]) for new in heirs])
                self._groups.append((heirs, cache))

    def reorder_cache(self, beam_idx: Tensor) -> None:
        self.batch_select_indices(beam_idx)

    def batch_repeat_interleave(self, repeats: int) -> None:
        self.batch_select_indices(torch.arange(len(self._checksums)).repeat_interleave(repeats))

    def crop(self, *_: Any, **__: Any) -> NoReturn:
        raise InputError(
            "this cache cannot take tokens back, since it may have rounded or dropped others for "
            "them; generate without an assistant model or prompt lookup"
        )

    activate_past_recording = crop

    def update(self, *_: Any, **__: Any) -> NoReturn:
        raise InputError(
            "give the cache to the model that it was made for, and not to a part of it"
        )

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        """The copy shares the model and the fitted matrices."""
        other, memo[id(self._backend)] = copy.copy(self), self._backend
        vars(other).update(copy.deepcopy(vars(self), memo))
        return other

    def go_on_with(self, tokens: Tensor, real: Tensor | None) -> None:
        """Choose for each of a batch's texts the cached sequence that it starts with."""
        real = torch.ones_like(tokens) if real is None else real
        if not real[:, -1].all():
            raise InputError('a text ends in padding; give the tokenizer padding_side="left"')
        if not self._length or real.shape[1] != tokens.shape[1]:  # These are only the new tokens.
            return
        starts = _checksums(tokens[:, : self._length], real[:, : self._length], [0] * len(tokens))
        if tokens.shape[1] <= self._length or not {*starts} <= {*self._checksums}:
            raise InputError(
                f"the input does not go on from the {self._length:,} tokens in the cache; give "
                f"those with their attention_mask and at least one more, or {START_AGAIN}"
            )
        self.batch_select_indices([self._checksums.index(each) for each in starts])

    def read(
        self,
        input_ids: Tensor,
        attention_mask: Tensor | None = None,
        position_ids: Tensor | None = None,
        logits_to_keep: int | Tensor = 0,
    ) -> Tensor:
        """Add tokens [batch, time], and return their logits as the model would."""
        backend, (batch, time) = self._backend, input_ids.shape
        real = self._real_tokens(input_ids, attention_mask, position_ids)
        if not self._length:
            self._groups = [([*range(batch)], backend.new_cache(batch, 0))]
            self._checksums = [0] * batch
        elif batch != len(self._checksums):  # `generate` repeats each text for its beams or samples
            self.batch_repeat_interleave(batch // len(self._checksums))
        self._is_reading, self._groups = True, list(self._regrouped(real))
        kept = slice(-logits_to_keep, None) if isinstance(logits_to_keep, int) else logits_to_keep
        logits = torch.zeros(*real[:, kept].shape, backend.vocab, device=backend.device)
        for members, cache in self._groups:
            if len(columns := real[members[0]].nonzero()[:, 0]):
                cache.capacity = cache.get_seq_length() + len(columns)
                found = backend.features(input_ids[members][:, columns], cache)
                features = found.new_zeros(len(members), time, found.shape[2])
                features[:, columns] = found
                rows = backend.logits(features[:, kept].flatten(0, 1))
                logits[members] = rows.unflatten(0, (len(members), -1))
        self._checksums = _checksums(input_ids, real, self._checksums)
        self._length, self._is_reading = self._length + time, False
        return logits

    def _real_tokens(self, tokens: Tensor, mask: Tensor | None, positions: Tensor | None) -> Tensor:
        """Return which of the new tokens are no padding, if they go on from those in the cache."""
        if self._is_reading:
            raise InputError(f"the cache was interrupted while it read some tokens; {START_AGAIN}")
        (batch, time), held = tokens.shape, len(self._checksums)
        mask = tokens.new_ones(batch, self._length + time) if mask is None else mask
        if mask.shape != (batch, self._length + time) or batch % max(held, 1):
            raise InputError(
                f"the cache holds {held} × {self._length:,} tokens, so {batch} × {time:,} more "
                f"with a mask of shape {[*mask.shape]} do not go on from it; {START_AGAIN}"
            )
        real, counted = mask[:, -time:].bool(), mask.long().cumsum(1)[:, -time:] - 1
        if positions is not None and ((positions != counted) & real).any():
            raise InputError("position_ids: the cache counts the unmasked tokens from 0; drop them")
        return real

    def _regrouped(self, real: Tensor) -> Iterator[tuple[list[int], PackedCache]]:
        """Part the sequences of a group whose new tokens are padded differently."""
        rows = real.cpu().numpy()
        for members, cache in self._groups:
            alike = _grouped((place, rows[each].tobytes()) for place, each in enumerate(members))
            for places in alike.values():
                part = cache
                if len(alike) > 1:
                    (part := copy.deepcopy(cache)).select(places)
                yield [members[place] for place in places], part


def _our_cache(model: torch.nn.Module, arguments: dict[str, Any]) -> GenerationCache | None:
    cache = arguments.get("cache", arguments.get("past_key_values"))
    if not isinstance(cache, GenerationCache):
        return None
    if cache._backend.module is not model:
        cache.update()
    if model.training or arguments.get("use_cache") is False:
        raise InputError("the cache needs model.eval(), and use_cache=True")
    return cache


def _generate(model: torch.nn.Module, generate: Forward, /, *args: Any, **kwargs: Any) -> Any:
    tokens = args[0] if args else kwargs.get("input_ids", kwargs.get("inputs"))
    if (cache := _our_cache(model, kwargs)) is not None and tokens is not None:
        cache.go_on_with(tokens, kwargs.get("attention_mask"))
    return generate(*args, **kwargs)


def _forward(model: torch.nn.Module, forward: Forward, /, *args: Any, **kwargs: Any) -> Any:
    given = dict(zip(parameters_of(type(model).forward), args, strict=False)) | kwargs
    if (cache := _our_cache(model, given)) is None:
        return forward(*args, **kwargs)
    skipped = "cache", "past_key_values", "use_cache", "return_dict"
    given = {
        k: e for k, e in given.items() if k not in skipped and e is not None and e is not False
    }
    if other := given.keys() - parameters_of(GenerationCache.read):
        raise InputError(f"{min(other)}: the cache only turns input_ids into logits; drop this")
    output: Any = CausalLMOutputWithPast
    return output(logits=cache.read(**given), cache=cache)
