"""What a suite resolves to: a model for each variant in each setting, with its data."""

from dataclasses import dataclass, field

from orchestrator.resolution.released_model import ReleasedModel
from orchestrator.suite.settings import named_test_label
from workers.data.source import Source
from workers.model.costs import Costs, costs
from workers.spec.model import ModelSpec
from workers.spec.resources import Resources
from workers.spec.settings import TrainSettings
from workers.spec.shape import Shape


@dataclass(frozen=True)
class TestSet:
    """Something that a model is scored on, other than the test split of its training data."""

    name: str | None
    """Its key in the task's `tests`, or None for the test text of a released model's task."""
    source: Source
    context: int


@dataclass(frozen=True)
class Setting:
    """One scale and one task. The task is None at a scale that has none."""

    scale: str
    task: str | None
    shape: Shape
    """The scale's shape. Under `match`, a variant's model may have another FFN width."""
    source: Source | None
    """The data that its models are trained or calibrated on, if they are."""
    train: TrainSettings
    """The training settings, with the budget converted to steps unless the data is unknown."""
    resources: Resources
    tests: tuple[TestSet, ...] = ()
    released: ReleasedModel | None = None
    calibration_tokens: int = 0

    @property
    def has_known_size(self) -> bool:
        """Whether an offline plan can tell how large its jobs are. A text's vocabulary may grow."""
        if not (self.source and self.source.unknown):
            return True
        has_shape = self.source.unknown == "content" or self.source.data.kind == "language"
        return has_shape and not (self.train.tokens or self.train.epochs)

    @property
    def unprepared_task(self) -> str | None:
        """The task, if its data is unknown. Only that tells its jobs from another such task's."""
        return self.task if self.source and self.source.unknown else None

    def task_label(self, test: TestSet | None) -> str | None:
        """Return the task under which the results on a test set appear."""
        if self.task and test and test.name:
            return named_test_label(self.task, test.name)
        return self.task

    @property
    def place(self) -> str:
        return place_in_words(self.scale, self.task)


def place_in_words(scale: str, task: str | None) -> str:
    return f'tasks.{task} at scale "{scale}"' if task else f"scales.{scale}"


@dataclass(frozen=True)
class Entry:
    """One variant's model in one setting."""

    variant: str
    setting: Setting
    pattern: str
    model: ModelSpec
    matched: str | None = None
    """Under `match: cache`, the setting that was chosen, such as "latent: 56", or else "none"."""

    @property
    def is_converted(self) -> bool:
        released = self.setting.released
        return bool(released and released.needs_conversion(self.model))

    @property
    def is_trained(self) -> bool:
        if self.setting.released:
            recovers = str(self.setting.train.recipe) == "recovery"
            return self.is_converted and recovers and not self.model.balanced
        return bool(self.setting.source)

    @property
    def costs(self) -> Costs:
        return costs(self.model)

    @property
    def label(self) -> str:
        return f"{self.variant}, {self.setting.task}, {self.setting.scale}"


@dataclass(frozen=True)
class Skipped:
    """A variant that cannot run in a setting, with the reason."""

    variant: str
    setting: Setting
    reason: str


@dataclass
class Resolution:
    """Everything that a suite resolves to, before hardware and seeds are considered."""

    baseline: str
    entries: list[Entry] = field(default_factory=list)
    skipped: list[Skipped] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    choices: list[str] = field(default_factory=list)
    """The sizes that `match: cache` chose, in words. One that misses is among the warnings."""
