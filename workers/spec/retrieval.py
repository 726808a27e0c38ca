"""The keys that a suite gives to a test of retrieval."""

from typing import Annotated, Self

from pydantic import Field, model_validator

from workers.spec.base import Size, Spec, Whole


class RetrievalTest(Spec):
    """Numbers and chains of variables that are hidden in the task's test text, and asked for."""

    retrieval: Size
    prompts: Annotated[Size, Field(le=1000)] = 5
    keys: Annotated[Whole, Field(le=64)] = 8
    distractors: Annotated[Whole, Field(le=64)] = 4
    chains: Annotated[Whole, Field(le=64)] = 2
    hops: Annotated[Size, Field(le=16)] = 2

    @model_validator(mode="after")
    def _asks_something(self) -> Self:
        if not (self.keys or self.chains):
            raise ValueError("keys and chains are both 0, which leaves no question; raise one")
        return self

    @property
    def context(self) -> int:
        return self.retrieval
