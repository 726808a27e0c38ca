"""The report: one HTML file that needs no network, and a file for each of its figures."""

import base64
from collections.abc import Collection, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from html import escape
from itertools import chain
from pathlib import Path

from dashboard import markup
from dashboard.charts import files
from dashboard.charts.figure import Figure
from dashboard.charts.overview import MOST_COLUMNS, trend
from dashboard.charts.scaling import fitted_gaps
from dashboard.charts.speed import roofline, serving
from dashboard.charts.tradeoff import tradeoff_figure
from dashboard.gallery import Gallery
from dashboard.report.style import STYLE
from orchestrator.analysis.comparison import Comparison, compare, require_baseline
from orchestrator.analysis.cost_axes import Cost, cache_axis, model_axis
from orchestrator.analysis.display import cell_row, comparison_notes, timing_caption
from orchestrator.analysis.metrics import KL, metric_name
from orchestrator.analysis.scaling import scaling_of
from orchestrator.analysis.timed_cells import headline_size
from orchestrator.analysis.tradeoff import TradeOff
from orchestrator.latex.floats import latex_figure
from orchestrator.shrink.answer import lines_of
from orchestrator.shrink.evidence import Evidence
from orchestrator.sizing.budget import CacheDtype
from orchestrator.store.catalog import PlannedSuite, TimedRound, timed_rounds
from orchestrator.store.reader import DECODER_KINDS, Run
from orchestrator.suite.question import Question
from workers.errors import InputError

DEFAULT_DTYPE: CacheDtype = "bfloat16"
POLICY = "default-src 'none'; img-src data:; style-src 'unsafe-inline'"


@dataclass(frozen=True)
class ReportOptions:
    """What a report covers. Without `tasks` or `scales`, it covers them all."""

    tasks: Collection[str] = ()
    scales: Collection[str] = ()
    context: int | None = None
    dtype: CacheDtype = DEFAULT_DTYPE
    budget: str = ""
    published: bool = False
    baseline: str | None = None
    size: float | None = None
    """The parameters at which each variant's gap is estimated."""
    engine: str | None = None
    max_kl: float | None = None
    metric: str | None = None
    """The name of the metric for the tasks that have it. The others keep their headline metric."""


def _budget_problem(tradeoff: TradeOff) -> str:
    run = tradeoff.comparison.setting
    return f"--budget, for task {run.task} at scale {run.scale}: {tradeoff.problem}"


@dataclass
class ReportDocument:
    """A report that grows as suites are added to it."""

    gallery: Gallery
    options: ReportOptions
    figures: dict[str, Figure] = field(default_factory=dict)
    """The figures, by the name of their files."""
    _tradeoffs: list[TradeOff] = field(default_factory=list)
    _has_scaling: bool = False
    _has_engines: bool = False
    _contents: list[str] = field(default_factory=list)
    _parts: list[str] = field(default_factory=list)

    def _figure(self, figure: Figure, *place: str) -> str:
        name = stem = files.file_name(*place, figure.title)
        for number in range(2, len(self.figures) + 3):  # two names can give the same file name
            if name not in self.figures:
                break
            name = f"{stem}-{number}"
        self.figures[name] = figure
        data = base64.b64encode(figure.csv().encode()).decode()
        link = f'<a download="{name}.csv" href="data:text/csv;base64,{data}">data</a>'
        return (
            f'<figure id="{name}"><p class="heading">{escape(figure.title)}{link}</p>'
            f"{files.svg(figure, 'transparent')}<figcaption>"
            f"{markup.paragraphs('caption', [figure.caption])}</figcaption></figure>"
        )

    def _pairs(self, figures: Sequence[Figure], *place: str) -> str:
        return f'<div class="pairs">{"".join(self._figure(each, *place) for each in figures)}</div>'

    def _section(self, suite: PlannedSuite, title: str, parts: Iterator[str]) -> None:
        if body := "".join(parts):
            anchor = f"section_{len(self._contents)}"
            entry = escape(f"{suite.name}: {title}")
            self._contents.append(f'<li><a href="#{anchor}">{entry}</a></li>')
            self._parts.append(f'<section id="{anchor}"><h2>{entry}</h2>{body}</section>')

    def _question(self, asked: Question | None) -> Question:
        """Return the report's own question, or else the one that `shrink` was asked."""
        options = self.options
        has_own = options.budget.strip() or options.max_kl is not None
        limits = asked if asked and not has_own else options
        keys = {"budget": limits.budget, "max_kl": limits.max_kl, "engine": options.engine}
        return Question.parse(keys)

    def _engines(self, evidence: Evidence) -> Iterator[str]:
        self._has_engines, question = True, self._question(evidence.asked)
        with suppress(InputError):  # a budget that cannot be read is reported with the comparison
            for line in lines_of(evidence, question):
                yield markup.paragraphs("answer", [line.sentence])
                yield markup.paragraphs("warning", line.warnings)
                yield markup.paragraphs("notice", line.notes)
                if commands := line.commands:
                    yield markup.preformatted("\n".join(commands))

    def _tradeoff(self, comparison: Comparison, budget: str) -> TradeOff:
        options, run = self.options, comparison.setting
        axis = model_axis(comparison, Cost.PARAMETERS)
        if run.has_cache:
            axis = cache_axis(self.gallery.reader, comparison, options.context, options.dtype)
        return TradeOff.within(comparison, axis, budget)

    def _comparison(self, suite: PlannedSuite, comparison: Comparison) -> Iterator[str]:
        gallery, run = self.gallery, comparison.setting
        place, data = (suite.name, run.task, run.scale), suite.data(run.task)
        evidence = Evidence.around(gallery.reader, run, self.options.context)
        asked = evidence.asked if evidence else None
        if evidence and (engine := self._question(asked).engine):
            comparison = (
                comparison.only([*evidence.variants_of(engine), run.baseline]) or comparison
            )
        if evidence and not asked and run.task_kind == "language":
            yield from self._engines(evidence)
        tradeoff = self._tradeoff(comparison, self._question(asked).budget)
        self._tradeoffs.append(tradeoff)
        if tradeoff.problem:
            unanswered = f"{_budget_problem(tradeoff)}. No best variant is named here."
            yield markup.paragraphs("warning", [unanswered])
        elif not asked:  # `shrink` has one answer for all of its stages
            yield markup.paragraphs("answer", [tradeoff.sentence])
        yield markup.paragraphs("warning", tradeoff.warnings)
        overlays = gallery.published(suite, comparison) if self.options.published else []
        for published in tuple(overlays) or (None,):
            if figure := tradeoff_figure(tradeoff, True, gallery.palette, data, published):
                yield self._figure(figure, *place, published.name if published else "")
        yield markup.table(tradeoff.rows)
        yield markup.paragraphs("notice", comparison_notes(comparison))
        figures = gallery.quality_figures(suite, comparison, True)
        yield self._pairs([*figures, *gallery.loss_curves(suite, comparison)], *place)

    def _overview(self, suite: PlannedSuite, comparisons: Sequence[Comparison]) -> Iterator[str]:
        maps: dict[str, list[Comparison]] = {}
        tasks: dict[str, list[Comparison]] = {}
        for each in comparisons:
            scale = each.setting.scale if len(comparisons) > MOST_COLUMNS else ""
            maps.setdefault(scale, []).append(each)
            tasks.setdefault(each.setting.task, []).append(each)
        for scale, own in maps.items():
            if len(own) > 1:
                yield self._figure(self.gallery.heat_map(suite, own), suite.name, scale)
        trends = "".join(
            self._figure(figure, suite.name, task)
            for task, own in tasks.items()
            if (figure := trend(own, True, self.gallery.palette, suite.data(task)))
        )
        if trends:
            yield f'<div class="pairs">{trends}</div>'
        for task, own in tasks.items():
            if scaling := scaling_of(self.gallery.reader, own):
                size, self._has_scaling = self.options.size, True
                figure = fitted_gaps(scaling, size, self.gallery.palette, suite.data(task))
                yield self._pairs([figure] if figure else [], suite.name, task)
                yield markup.paragraphs("notice", scaling.sentences(size))

    def _timings(self, suite: PlannedSuite, timed: TimedRound) -> Iterator[str]:
        cells, place = self.gallery.cells(suite, timed), (suite.name, timed.name)
        yield markup.paragraphs("warning", timed.warnings)
        if size := headline_size(cells):
            yield self._pairs(self.gallery.speed_figures(cells, *size), *place)
            yield self._figure(roofline(cells), *place)
        yield markup.table(list(map(cell_row, cells)))
        yield markup.paragraphs("caption", [timing_caption(cells[0])])
        if served := self.gallery.serving(suite, timed):
            yield self._pairs(serving(served, self.gallery.palette), *place)
            yield markup.table(list(map(cell_row, served)))
            yield markup.paragraphs("caption", [timing_caption(served[0])])

    def _runs(self, suite: PlannedSuite) -> list[Run]:
        tasks, scales = self.options.tasks, self.options.scales
        return [
            run
            for task, scale in suite.trained
            if task in (tasks or [task]) and scale in (scales or [scale])
            for run in self.gallery.runs(suite, task=task, scale=scale)
        ]

    def add(self, *suites: PlannedSuite) -> None:
        runs, metric = list(map(self._runs, suites)), self.options.metric
        metric = None if metric is None else metric_name(metric, chain(*runs))
        for suite, own in zip(suites, runs, strict=True):
            self._add(suite, own, metric)

    def _add(self, suite: PlannedSuite, runs: Sequence[Run], metric: str | None) -> None:
        tasks, scales = self.options.tasks, self.options.scales
        reader, is_shrink = self.gallery.reader, bool(runs and suite.settings.get("shrink"))
        if is_shrink and (evidence := Evidence.around(reader, runs[0], self.options.context)):
            self._section(suite, "the answer for each engine", self._engines(evidence))
        cells = reader.cells(suite.name, suite.plan_id) if any(run.model for run in runs) else []
        comparisons = compare(
            runs, cells, metric or (KL if is_shrink else None), self.options.baseline
        )
        for each in comparisons:
            title = f"task {each.setting.task} at scale {each.setting.scale}"
            self._section(suite, title, self._comparison(suite, each))
        self._section(suite, "across tasks and scales", self._overview(suite, comparisons))
        of_tasks = {(run.scale, run.vocab) for run in runs if run.task_kind in DECODER_KINDS}
        for timed in timed_rounds(self.gallery.reader, suite):
            is_of_task = not tasks or (timed.scale, timed.vocab) in of_tasks
            if is_of_task and timed.scale in (scales or [timed.scale]):
                title = f"speed and memory at scale {timed.name}"
                self._section(suite, title, self._timings(suite, timed))

    @property
    def budget_problems(self) -> list[str]:
        """A message for each comparison whose cost the budget could not be applied to."""
        return [_budget_problem(each) for each in self._tradeoffs if each.problem]

    def require_options_used(self) -> None:
        """Refuse an option that applies to none of the comparisons that were added."""
        options, tradeoffs = self.options, self._tradeoffs
        if options.baseline is not None:
            variants = (name for each in tradeoffs for name in each.comparison.variants)
            require_baseline(options.baseline, variants)
        if (options.engine or options.max_kl) and not self._has_engines:
            raise InputError("--engine and --max-kl are for a released model; leave them out")
        if options.size and not self._has_scaling:
            raise InputError("--at: no task here has three scales to fit; leave it out")
        # If any task has a cache, the budget is for caches: "80" must not pass as 80 parameters.
        with_cache = [each for each in tradeoffs if each.axis.cost is Cost.CACHE]
        budgeted = with_cache or tradeoffs
        problems = [_budget_problem(each) for each in budgeted if each.problem]
        if options.budget.strip() and len(problems) == len(budgeted):
            untrained = "--budget: nothing here was trained, so no variant can be the best"
            raise InputError(problems[0] if problems else f"{untrained}; leave it out")
        dtype = None if options.dtype == DEFAULT_DTYPE else options.dtype
        for flag, given in {"--context": options.context, "--dtype": dtype}.items():
            if given and not with_cache:
                raise InputError(
                    f"{flag} {given}: it sets the size of a trained model's cache, and no task "
                    "here has one; leave it out"
                )

    def html(self) -> str:
        empty = "" if self._parts else "Nothing here was trained or timed."
        notices = filter(None, (self.gallery.label, empty))
        return (
            '<!DOCTYPE html>\n<html lang="en"><head><meta charset="utf-8">'
            f'<meta http-equiv="Content-Security-Policy" content="{POLICY}">'
            '<meta name="viewport" content="width=device-width, initial-scale=1">'
            f"<title>qkvbench report</title><style>{markup.STYLE}{STYLE}</style></head><body>"
            f"<h1>Which attention?</h1>{markup.paragraphs('notice', notices)}"
            f"<nav><ul>{''.join(self._contents)}</ul></nav>\n"
            + "\n".join(self._parts)
            + "</body></html>\n"
        )

    def write_figures(
        self, folder: Path, forms: Collection[files.FileFormat], points: float | None = None
    ) -> None:
        """Write each figure in these formats, with its data and its caption beside it.

        With `points`, it is laid out for print at that width, and comes with a LaTeX float.
        """
        folder.mkdir(parents=True, exist_ok=True)
        for name, shown in self.figures.items():
            figure = shown.printed(points) if points else shown
            caption = f"{figure.title}. {figure.caption} {self.gallery.label}".strip()
            (folder / f"{name}.txt").write_text(f"{caption}\n", "utf-8")
            (folder / f"{name}.csv").write_bytes(files.content(figure, "csv"))
            for form in forms:
                (folder / f"{name}.{form}").write_bytes(files.content(figure, form))
            if points and {"pdf", "png"}.intersection(forms):
                source = latex_figure((folder / name).as_posix(), caption, name)
                (folder / f"{name}.tex").write_text(source, "utf-8")
