"""The question that `shrink` was asked. Its suite keeps it, so that the pages can answer it too."""

from typing import Annotated, Literal

from pydantic import Field

from workers.spec.base import Spec

EngineName = Literal["llama.cpp", "vllm", "transformers"]


class Question(Spec):
    """It changes no job. With neither `budget` nor `max_kl`, any smaller cache fits."""

    budget: Annotated[str, Field(coerce_numbers_to_str=True)] = ""
    max_kl: Annotated[float, Field(gt=0, le=100)] | None = None
    engine: EngineName | None = None
    text: str = "text.txt"
    """The plain text on which an engine can confirm the answer."""
    adapter: bool = False
    """Whether the model has an adapter, which must be merged into it for an engine."""
