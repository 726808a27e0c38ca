"""The frame around every page: the navigation, and the choice between a store and the example."""

from collections.abc import Callable
from contextlib import suppress
from functools import partial
from itertools import count
from time import monotonic

import streamlit as st
from sqlalchemy.exc import DBAPIError

from dashboard import markup
from dashboard.gallery import Gallery
from dashboard.views import compare, runs, sizing, speed, sql, tradeoffs
from dashboard.views.run_progress import REFRESH_SECONDS
from dashboard.widgets import elements, screen
from dashboard.widgets.selections import Selections
from orchestrator.store.connection import EmptyStoreError
from workers.errors import InputError

SIZING_RETRY_SECONDS = 30
View = Callable[[Gallery, Selections], None]
TITLES = {
    "tradeoffs": "Trade-offs",
    "compare": "Compare",
    "speed": "Speed and memory",
    "runs": "Runs",
    "sizing": "Sizing",
    "sql": "SQL",
}
_RESULT_VIEWS: dict[str, View] = {
    "tradeoffs": tradeoffs.show,
    "compare": compare.show,
    "speed": speed.show,
    "runs": runs.show,
    "sql": sql.show,
}


def _open_store(db: str) -> Gallery | None:
    """Return the store's results, or None if it has no suite yet."""
    try:
        gallery = Gallery.open(db)
    except EmptyStoreError:
        return None
    return gallery if gallery.catalog.suites else None


def _open(db: str | None, selections: Selections) -> Gallery | None:
    """Return the example if the visitor asked for it, and otherwise the store's results."""
    if db is not None and not selections.get("example"):
        return _open_store(db)
    with st.container(horizontal=True, vertical_alignment="center"):
        if db is not None:
            st.button("Back to my results", on_click=selections.set, args=["example"])
        gallery = Gallery.of_example()
        elements.write("notice", gallery.label)
    return gallery


def _welcome(selections: Selections) -> None:
    st.subheader("No results yet", anchor=False)
    st.markdown("Write a suite and run it. These pages fill while it runs.")
    st.code("qkvbench init\nqkvbench run", language=None, width=420)
    st.markdown("If your results are elsewhere, start the dashboard with `--db`.")
    st.button("Open the example", type="primary", on_click=selections.set, args=["example", "1"])


def _redraw_when_readable(db: str) -> None:
    """Keep looking at a store that is empty or down, and redraw the page once it has a suite."""
    looks = count()

    @st.fragment(run_every=REFRESH_SECONDS)
    def look() -> None:
        with suppress(InputError, DBAPIError):
            if next(looks) and _open_store(db):  # the page itself has just taken the first look
                st.rerun()

    look()


def _show_results(page: str, db: str | None, selections: Selections) -> None:
    waits = True
    with elements.explained():
        if gallery := _open(db, selections):
            waits = page == "runs"  # on other pages, an error from here on may be the visitor's
            _RESULT_VIEWS[page](gallery, selections)
            waits = False
        else:
            _welcome(selections)
    if waits and db is not None:
        _redraw_when_readable(db)


def _show_sizing(db: str | None, selections: Selections) -> None:
    """Sizing needs no store. It only offers the scales of the store's suites as further models."""
    gallery = None
    with st.container():
        # A server that does not answer would otherwise hold up every change of a control.
        if monotonic() > st.session_state.get("skip the store until", 0):
            try:
                gallery = _open(db, selections)
            except (InputError, DBAPIError):
                st.session_state["skip the store until"] = monotonic() + SIZING_RETRY_SECONDS
        if monotonic() < st.session_state.get("skip the store until", 0):
            elements.write("notice", "The store cannot be read, so its scales are not offered.")
    with elements.explained():
        sizing.show(gallery, selections)


def show_page(page: str, db: str | None) -> None:
    selections, problems = Selections(page), st.empty()
    if page == "sizing":
        _show_sizing(db, selections)
    else:
        _show_results(page, db, selections)
    if selections.problems:
        with problems:
            elements.write("warning", *selections.problems)
    selections.publish()


def show(db: str | None) -> None:
    pages = [
        st.Page(partial(show_page, page, db), title=title, url_path=page)
        for page, title in TITLES.items()
    ]
    chosen = st.navigation(pages, position="top")
    st.set_page_config(page_title=f"{chosen.title} · qkvbench", layout="wide")
    st.html(f"<style>{markup.STYLE}{elements.STYLE}</style>")
    if screen.measure():
        chosen.run()
