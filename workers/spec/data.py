"""The data of each task, as a job sees it: by its content and settings, never its path."""

import math
from typing import Annotated, ClassVar, Literal, Self

from pydantic import Field

from workers.spec.base import Spec
from workers.spec.io_layers import IOLayers, PatchIO, SetIO, TokenIO, TranslationIO
from workers.spec.shape import Shape

BYTES_VOCAB = 256
DIGITS = 10
FEW_SEQUENCES = 10**8
Problem = Literal["reverse", "sort", "sub", "swap", "copy"]


class Data(Spec):
    def io_layers(self) -> IOLayers | None:
        return None

    def fitted(self, shape: Shape) -> Shape:
        """Return a scale's shape with the sizes that the task decides, such as the vocabulary."""
        raise NotImplementedError

    def example_tokens(self, context: int) -> float:
        return context

    def without_test(self) -> Self:
        """Return only what decides a trained model's weights."""
        return self

    def corrections(self, context: int) -> list[str]:
        """Name what changes the result at this context only, for the id of a job."""
        return []


class TextData(Data):
    """Data whose test split can change while its other splits stay the same."""

    fingerprint: str
    training_fingerprint: str = ""
    """A hash of the training and validation splits, which `fingerprint` covers too."""
    _labels: ClassVar[tuple[str, ...]] = ("training_fingerprint",)

    def without_test(self) -> Self:
        return self.replace(fingerprint=self.training_fingerprint or self.fingerprint)


class LanguageData(TextData):
    kind: Literal["language"] = "language"
    tokenizer: str
    vocab: int
    long_contexts: tuple[int, ...] = ()
    windows: tuple[int, int] | None = None
    """The first window of the test split that is scored, and the one after the last."""

    def without_test(self) -> Self:
        return super().without_test().replace(long_contexts=())

    def fitted(self, shape: Shape) -> Shape:
        return shape.replace(vocab=max(shape.vocab, self.vocab))


class SyntheticData(Data):
    kind: Literal["synthetic"] = "synthetic"
    problem: Problem
    length: int
    examples: int
    partitioned: bool = False
    """Whether each list belongs to one split, because free draws would put some in two."""

    def io_layers(self) -> IOLayers:
        return TokenIO()

    def fitted(self, shape: Shape) -> Shape:
        return shape.replace(context=self.length, vocab=DIGITS)


class RecallData(Data):
    """The recall task's data. Token 0 is filler, the keys follow it, and then come the values."""

    kind: Literal["recall"] = "recall"
    pairs: tuple[int, ...]
    symbols: int

    def sequences(self, context: int) -> list[int]:
        """Return the number of possible sequences, for each number of pairs."""
        keys = self.symbols // 2
        return [
            math.perm(keys, pairs)
            * (self.symbols - keys) ** pairs
            * math.perm(max(0, context - 2 * pairs), pairs)
            for pairs in self.pairs
        ]

    def is_partitioned(self, context: int) -> bool:
        """Return whether each sequence belongs to one split, because free draws would repeat."""
        return min(self.sequences(context)) < FEW_SEQUENCES

    def corrections(self, context: int) -> list[str]:
        return ["each sequence belongs to one split"] if self.is_partitioned(context) else []

    def fitted(self, shape: Shape) -> Shape:
        return shape.replace(vocab=max(shape.vocab, 1 + self.symbols))


class ImageData(Data):
    kind: Literal["images"] = "images"
    fingerprint: str
    height: int
    width: int
    channels: int
    classes: int
    patch: int

    def io_layers(self) -> IOLayers:
        return PatchIO(patch=self.patch, channels=self.channels, classes=self.classes)

    def fitted(self, shape: Shape) -> Shape:
        patches = self.height // self.patch * (self.width // self.patch)
        return shape.replace(context=1 + patches, vocab=self.classes).with_positions("learned")


class SetData(Data):
    kind: Literal["set-anomaly"] = "set-anomaly"
    fingerprint: str
    features: int
    set_size: int

    def io_layers(self) -> IOLayers:
        return SetIO(features=self.features)

    def fitted(self, shape: Shape) -> Shape:
        """A set has no order, so its model has neither positions nor a convolution."""
        unordered = shape.replace(convolution=None).with_positions("none")
        return unordered.replace(context=self.set_size, vocab=self.set_size)


class TranslationData(TextData):
    kind: Literal["translation"] = "translation"
    vocab: int
    label_smoothing: float
    mean_target_tokens: float

    def io_layers(self) -> IOLayers:
        return TranslationIO()

    def fitted(self, shape: Shape) -> Shape:
        return shape.replace(vocab=max(shape.vocab, self.vocab))

    def example_tokens(self, context: int) -> float:
        return self.mean_target_tokens


class DownstreamData(Data):
    """A task or a group of tasks of `lm-eval`."""

    kind: Literal["downstream"] = "downstream"
    fingerprint: str
    """A hash of its prompts, its answers and the way they are scored."""


class PassKeyData(Data):
    """Texts in which a pass key is hidden, and then asked for."""

    kind: Literal["pass-key"] = "pass-key"
    fingerprint: str


class RetrievalData(Data):
    """Prompts that hide keys and chains of variables, each with its questions."""

    kind: Literal["retrieval"] = "retrieval"
    fingerprint: str


TestData = Annotated[
    LanguageData | RecallData | DownstreamData | PassKeyData | RetrievalData,
    Field(discriminator="kind"),
]
TaskData = Annotated[
    LanguageData | SyntheticData | RecallData | ImageData | SetData | TranslationData,
    Field(discriminator="kind"),
]
