"""Scores a model on a task of `lm-eval`, which builds the prompts and computes the metrics."""

import io
import math
from collections import defaultdict, deque
from collections.abc import Generator, Iterator, Sequence
from contextlib import redirect_stderr
from itertools import groupby
from numbers import Real
from statistics import fmean, stdev
from typing import Any

import lm_eval
from lm_eval.api.model import LM, TemplateLM
from lm_eval.models.utils import normalize_gen_kwargs, postprocess_generated_text
from lm_eval.utils import get_rolling_token_windows, make_disjoint_window

from workers.data.arrays import Arrays
from workers.data.downstream import Loaded, build_requests, prepared_task, seed_examples
from workers.scoring.generation import LanguageModel, Sampling, Tokens
from workers.scoring.likelihood import log_likelihoods
from workers.spec.events import Score

REQUESTS_AT_ONCE = {"loglikelihood": 256, "loglikelihood_rolling": 1, "generate_until": 1}
MAX_NEW_TOKENS = 256  # lm-eval's default


class Adapter(TemplateLM):  # type: ignore[misc]
    """Answers lm-eval's requests as its own `hf` model does, with at most `context` tokens."""

    def __init__(self, model: LanguageModel, context: int) -> None:
        super().__init__()
        self._model, self._context, self._generated = model, context, 0
        self.shortened = 0
        """The number of requests that did not fit the context."""

    @property
    def eot_token_id(self) -> int:
        return self._model.tokenizer.separator

    @property
    def prefix_token_id(self) -> int:
        return self._model.tokenizer.start

    def tok_encode(self, string: str, add_special_tokens: bool | None = None) -> list[int]:
        return self._model.tokenizer.encode(string, add_special_tokens is not False)

    def _fitted(self, prompt: Tokens, continuation: Tokens) -> Iterator[tuple[Tokens, Tokens]]:
        """Cut the prompt's start to fit. A continuation that is too long is scored in parts."""
        prompt = prompt or [self.prefix_token_id]
        size = self._context if len(continuation) <= self._context else max(1, self._context // 2)
        for start in range(0, len(continuation), size):
            part = continuation[start : start + size]
            yield [*prompt, *continuation[:start]][len(part) - self._context - 1 :], part

    def _loglikelihood_tokens(
        self, requests: Sequence[tuple[object, Tokens, Tokens]], **_: object
    ) -> list[tuple[float, bool]]:
        self.shortened += sum(len(a) + len(b) > self._context + 1 for _, a, b in requests)
        parts = [list(self._fitted(prompt, continuation)) for _, prompt, continuation in requests]
        scored = iter(log_likelihoods(self._model.backend, [part for own in parts for part in own]))
        by_request = ([next(scored) for _ in own] for own in parts)
        return [(sum(p for p, _ in own), all(greedy for _, greedy in own)) for own in by_request]

    def loglikelihood(self, requests: list[Any], disable_tqdm: bool = True) -> Any:
        return super().loglikelihood(requests, disable_tqdm)

    def loglikelihood_rolling(self, requests: list[Any]) -> list[float]:
        totals: list[float] = []
        for (text,) in (each.args for each in requests):
            windows = get_rolling_token_windows(
                self.tok_encode(text), self.prefix_token_id, self._context, 1
            )
            pairs: list[Any] = [(None, *make_disjoint_window(window)) for window in windows]
            totals.append(sum(nats for nats, _ in self._loglikelihood_tokens(pairs)))
        return totals

    def generate_until(self, requests: list[Any]) -> list[str]:
        return [self._generate(*each.args) for each in requests]

    def _generate(self, text: str, options: dict[str, Any]) -> str:
        keys, tokenizer = normalize_gen_kwargs(options, MAX_NEW_TOKENS), self._model.tokenizer
        limit, stops = keys["max_gen_toks"], list(filter(None, keys["until"]))
        if limit >= self._context:  # lm-eval's own model refuses this
            limit = max(1, self._context // 2)
        self._generated += 1
        sampling = Sampling(max_tokens=limit, seed=self._generated)
        if keys.get("do_sample"):
            temperature, top_p = keys.get("temperature", 1.0), keys.get("top_p", 1.0)
            sampling = sampling.replace(
                temperature=temperature, top_k=keys.get("top_k"), top_p=top_p
            )
        prompt, room = self.tok_encode(text) or [tokenizer.start], max(1, self._context - limit)
        self.shortened += len(prompt) > room
        tokens: list[int] = []
        for token in self._model.continue_tokens(prompt[-room:], sampling):
            tokens.append(token)
            texts = tokenizer.decode(tokens), tokenizer.spelled_out(tokens)
            if any(stop in text for stop in stops for text in texts):
                break
        return str(postprocess_generated_text(tokenizer.decode(tokens), stops, None))


class _Answered(LM):  # type: ignore[misc]
    """Hands lm-eval answers that were computed before, so that their progress could be reported."""

    def __init__(self) -> None:
        super().__init__()
        self.answers: dict[str, deque[Any]] = defaultdict(deque)

    def _answer(self, requests: list[Any]) -> list[Any]:
        return [self.answers[repr(each.args)].popleft() for each in requests]

    loglikelihood = loglikelihood_rolling = generate_until = _answer


def _number(value: object) -> float | None:
    return float(value) if isinstance(value, Real) and math.isfinite(value) else None


def _items(
    samples: Sequence[Any], metric: str, filter_name: str, value: float
) -> list[float] | None:
    """Return a metric's value for each question, if it is the mean of those."""
    found = [_number(each.get(metric)) for each in samples if each["filter"] == filter_name]
    items = [each for each in found if each is not None]
    is_mean = items and len(items) == len(found) and math.isclose(fmean(items), value, abs_tol=1e-9)
    return items if is_mean else None


def _scores(results: dict[str, Any], loaded: Loaded, keep_items: bool) -> list[Score]:
    """Return the scores of the whole task or group, and then those of its parts by name."""
    names, scores = [*loaded["groups"], *loaded["tasks"]], list[Score]()
    for name in names:
        is_whole = name == names[0] and (name in loaded["groups"] or len(names) == 1)
        group = loaded["groups"].get(name)
        tasks = [task.task_name for task in group.get_all_tasks()] if group else [name]
        samples = [sample for task in tasks for sample in results["samples"][task]]
        for key, found in results["results"].get(name, {}).items():
            metric, _, filter_name = key.partition(",")
            if not filter_name or metric.endswith("_stderr") or (value := _number(found)) is None:
                continue
            label = metric if filter_name == "none" else f"{metric} ({filter_name})"
            items = _items(samples, metric, filter_name, value)
            score = Score(
                position=len(scores),
                metric=label if is_whole else f"{name}: {label}",
                value=value,
                higher_is_better=results["higher_is_better"].get(name, {}).get(metric) is not False,
                standard_error=stdev(items) / len(items) ** 0.5 if items and items[1:] else None,
                items=items if keep_items else None,
            )
            scores.append(score)
    return scores


def evaluate(
    adapter: Adapter, arrays: Arrays, keep_items: bool
) -> Generator[float, None, list[Score]]:
    """Score the adapter's model on a prepared task, and yield the share that is done."""
    with prepared_task(arrays) as (loaded, limit):
        requests, answered, done = build_requests(loaded, limit), _Answered(), 0
        for kind, same_kind in groupby(requests, lambda each: each.request_type):
            waiting, size = list(same_kind), REQUESTS_AT_ONCE[kind]
            for start in range(0, len(waiting), size):
                some = waiting[start : start + size]
                for request, answer in zip(some, getattr(adapter, kind)(some), strict=True):
                    answered.answers[repr(request.args)].append(answer)
                yield (done := done + len(some)) / len(requests)
        seed_examples(loaded)
        with redirect_stderr(io.StringIO()):  # lm-eval draws progress bars of its own
            results = lm_eval.evaluate(answered, loaded, limit, bootstrap_iters=0)
        return _scores(results, loaded, keep_items)
