"""The `report` command."""

from enum import StrEnum
from fractions import Fraction
from pathlib import Path
from typing import Annotated

import typer

from qkvbench.cli.options import Db, Example
from qkvbench.defaults import DEFAULT_STORE
from qkvbench.output.formats import say
from workers.data.paths import expand_home
from workers.errors import InputError, located, suggest

POINTS = {
    "pt": Fraction(1),
    "in": Fraction(72),
    "cm": Fraction(3600, 127),
    "mm": Fraction(360, 127),
}
LEAST_POINTS, MOST_POINTS = 200, 1000


class FigureFormat(StrEnum):
    SVG = "svg"
    PDF = "pdf"
    PNG = "png"
    NONE = "none"


def _read_width(text: str) -> float:
    """Return a figure's width in points."""
    from orchestrator.latex.floats import COLUMN_POINTS
    from orchestrator.units import read_amount

    points = COLUMN_POINTS if text.strip().lower() == "column" else read_amount(text, POINTS)
    if points is None or not LEAST_POINTS <= points <= MOST_POINTS:
        raise InputError(
            f"--figure-width {text}: give column, or a width from {LEAST_POINTS}pt to "
            f"{MOST_POINTS}pt with its unit, such as 3.25in or 84mm"
        )
    return float(points)


def report(
    output: Annotated[Path, typer.Option("--output", "-o", help="The HTML file.")] = Path(
        "report.html"
    ),
    figures: Annotated[
        Path | None, typer.Option(help="The figures' folder. Default: OUTPUT-figures.")
    ] = None,
    figure_format: Annotated[
        list[FigureFormat] | None,
        typer.Option(case_sensitive=False, help="May be repeated. Default: svg, or pdf for print."),
    ] = None,
    suite: Annotated[list[str] | None, typer.Option(help="Only this suite.")] = None,
    task: Annotated[list[str] | None, typer.Option(help="Only this task.")] = None,
    scale: Annotated[list[str] | None, typer.Option(help="Only this scale.")] = None,
    budget: Annotated[
        str,
        typer.Option(
            help="The largest cache, such as 2GiB or 50%. For an encoder, the most parameters."
        ),
    ] = "",
    context: Annotated[
        str | None,
        typer.Option(metavar="N", help="The context to size the cache for. Default: as trained."),
    ] = None,
    dtype: Annotated[
        str, typer.Option(help="The cache's dtype: float32, bfloat16, float16, float8 or int8.")
    ] = "bfloat16",
    published: Annotated[
        bool, typer.Option("--published", help="Also show the differences that the paper reports.")
    ] = False,
    example: Example = False,
    db: Db = DEFAULT_STORE,
    baseline: Annotated[
        str | None, typer.Option(help="The variant to compare against. Default: the suite's.")
    ] = None,
    at: Annotated[
        str | None,
        typer.Option(metavar="SIZE", help="Estimate each gap at this many parameters, as 1.2B."),
    ] = None,
    engine: Annotated[
        str | None, typer.Option(help="Only what llama.cpp, vllm or transformers runs.")
    ] = None,
    max_kl: Annotated[
        float | None, typer.Option(help="Name each engine's smallest cache within this KL.")
    ] = None,
    metric: Annotated[
        str | None, typer.Option(help="Such as kl. Default: each task's headline metric.")
    ] = None,
    figure_width: Annotated[
        str | None,
        typer.Option(metavar="WIDTH", help="Lay the figures out for print: column, or as 3.25in."),
    ] = None,
) -> None:
    """Write the results as one HTML file that opens offline, and each figure with its data."""
    from dashboard.charts.files import MEDIA_TYPES
    from dashboard.gallery import Gallery
    from dashboard.report.document import ReportDocument, ReportOptions
    from orchestrator.analysis.scaling import read_size
    from orchestrator.sizing import CACHE_ELEMENT_BYTES
    from orchestrator.store.filters import require_matches
    from orchestrator.units import read_count

    output, figures = expand_home(output), figures and expand_home(figures)
    if output.suffix.lower() not in (".html", ".htm"):  # or a slip could overwrite a store
        raise InputError(f"--output {output}: name a file that ends in .html")
    with located("--context"):
        tokens = None if context is None else read_count(context)
    points = None if figure_width is None else _read_width(figure_width)
    with located("--at"):
        size = None if at is None else read_size(at)
    if not (cache_dtype := next((n for n in CACHE_ELEMENT_BYTES if n == dtype.lower()), None)):
        raise InputError(f'--dtype: there is no "{dtype}"; {suggest(dtype, CACHE_ELEMENT_BYTES)}')
    gallery = Gallery.of_example() if example else Gallery.open(db)
    require_matches(gallery.reader, suite or (), task or (), scale or ())
    suites = [
        gallery.catalog.suites[name] for name in dict.fromkeys(suite or gallery.catalog.suites)
    ]
    document = ReportDocument(
        gallery,
        ReportOptions(
            task or (),
            scale or (),
            tokens,
            cache_dtype,
            budget,
            published,
            baseline,
            size,
            engine,
            max_kl,
            metric,
        ),
    )
    document.add(*suites)
    document.require_options_used()
    for problem in document.budget_problems:
        say(f"warning: {problem}. The report names no best variant there.")
    usual = FigureFormat.PDF if points else FigureFormat.SVG
    forms = [form for form in MEDIA_TYPES if form in (figure_format or [usual])]
    folder, also = figures or output.with_name(f"{output.stem}-figures"), ""
    if points and (signs := set(folder.as_posix()) & set("%#{}\\")):
        raise InputError(
            f"LaTeX cannot include a figure from {folder}, whose name has {min(signs)}; "
            "name another folder with --figures"
        )
    try:
        output.parent.mkdir(parents=True, exist_ok=True)
        output.write_text(document.html(), "utf-8")
        if forms and document.figures:
            document.write_figures(folder, forms, points)
            also = f", and {len(document.figures)} figures with their data and captions in {folder}"
    except OSError as error:
        raise InputError(f"{error.filename or output}: {error.strerror}; write elsewhere") from None
    say(f"Wrote {output}{also}.")
