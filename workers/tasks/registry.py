"""Maps each kind of task to the function that prepares its data, and to its `Task` class."""

from collections.abc import Callable
from typing import Any

from workers.data.arrays import Arrays
from workers.data.corpus import language_source
from workers.data.features import set_source
from workers.data.images import image_source
from workers.data.parallel import translation_source
from workers.data.source import Request, Source
from workers.spec.data import RecallData, SyntheticData, TaskData
from workers.spec.settings import AnyTask, RecallSettings, SyntheticSettings
from workers.tasks.base import Task
from workers.tasks.images import ImageTask
from workers.tasks.language import LanguageTask
from workers.tasks.recall import RecallTask
from workers.tasks.sets import SetTask
from workers.tasks.synthetic import SyntheticTask, with_disjoint_splits
from workers.tasks.translation import TranslationTask


def _synthetic(settings: SyntheticSettings, _: Request) -> Source:
    data = SyntheticData(**settings.model_dump(exclude={"train", "resources"}))
    return Source(with_disjoint_splits(data))


def _recall(settings: RecallSettings, _: Request) -> Source:
    return Source(RecallData(pairs=tuple(sorted(settings.pairs)), symbols=settings.symbols))


TASKS: dict[str, tuple[Callable[[Any, Request], Source], type[Task]]] = {
    "language": (language_source, LanguageTask),
    "synthetic": (_synthetic, SyntheticTask),
    "recall": (_recall, RecallTask),
    "images": (image_source, ImageTask),
    "set-anomaly": (set_source, SetTask),
    "translation": (translation_source, TranslationTask),
}


def open_source(settings: AnyTask, request: Request) -> Source:
    return TASKS[settings.kind][0](settings, request)


def make_task(data: TaskData, arrays: Arrays | None, context: int, seed: int) -> Task:
    return TASKS[data.kind][1](data, arrays or {}, context, seed)
