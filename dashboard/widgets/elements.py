"""Text, tables and figures on a page.

Streamlit reads most strings as Markdown. These functions show users' names as plain text.
"""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager

import streamlit as st
from sqlalchemy.exc import DBAPIError

from dashboard import markup
from dashboard.charts import files
from dashboard.charts.figure import Figure
from dashboard.widgets import downloads, screen, streamlit_css
from dashboard.widgets.selections import Selections
from orchestrator.analysis.display import capitalised
from orchestrator.store.connection import cause
from workers.errors import InputError

STYLE = (
    streamlit_css.STYLE
    + """
svg.marks { max-width: 100%; height: auto; }
[class*=st-key-fill-] :is(div:has(svg.marks), svg.marks) { width: 100% !important; }
@media (width > 900px) {
  [class*=st-key-fill-] svg.marks { max-height: max(24rem, 100vh - 22rem); }
}
.st-key-screen, .st-key-refused { display: none; }
[class*=st-key-download-] button { min-height: 0; }
[class*=st-key-download-] button p { font-size: 0.8rem; }
textarea { font-family: "Source Code Pro", monospace !important; font-size: 0.85rem !important; }
"""
)


def write(kind: markup.Kind, *texts: str) -> None:
    if texts:
        st.html(markup.paragraphs(kind, texts))


def table(rows: Sequence[Mapping[str, str]]) -> None:
    """Show rows as plain HTML, because `st.table` would read their cells as Markdown."""
    if rows:
        st.html(markup.table(rows))


def _save(figure: Figure, form: files.FileFormat) -> None:
    """Save a figure with the text around it, under a name that no other view has."""
    selections = Selections.current()
    texts = [*figure.notes, figure.caption, *selections.in_words()]
    stem = files.file_name(*selections.subject(), figure.title)
    name = f"{stem}-{files.fingerprint(figure.chart_spec, figure.csv(), texts)}.{form}"
    downloads.save(name, files.MEDIA_TYPES[form], files.content(figure, form, texts))


def draw(figure: Figure, place: str = "", fill: bool = False, warnings: Sequence[str] = ()) -> None:
    """Show a figure with its title, download buttons, warnings and caption.

    Figures with the same title on one page need a different `place`. With `fill`, the chart is
    as wide as the page allows while it stays whole on the first screen.
    """
    shown = figure.narrow() if screen.is_narrow() else figure
    with st.container(gap="xsmall", key=f"fill-{place}" if fill else None):
        with st.container(horizontal=True, vertical_alignment="center"):
            write("heading", figure.title)
            with st.container(horizontal=True, width="content"):
                clicked = [
                    form
                    for form in files.MEDIA_TYPES
                    if downloads.button(form.upper(), f"{place}/{figure.title}.{form}")
                ]
        st.vega_lite_chart(shown.spec(), width="content", theme=None, alt=figure.title)
        write("warning", *warnings)
        write("caption", shown.caption)
        for form in clicked:
            _save(figure, form)


def draw_in_pairs(figures: Iterable[Figure | None], place: str = "") -> None:
    drawn = list(filter(None, figures))
    for start in range(0, len(drawn), 2):
        for column, figure in zip(st.columns(2, gap="large"), drawn[start:], strict=False):
            with column:
                draw(figure, place)


@contextmanager
def explained() -> Iterator[None]:
    """On bad input or an unreadable store, show the reason and skip the rest of the block."""
    try:
        yield
    except InputError as error:
        write("warning", f"{error}.")
    except DBAPIError as error:
        write("warning", f"The store cannot be read. {capitalised(cause(error))}.")
