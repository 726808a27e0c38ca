"""Tells the server whether the visitor's window is narrow, so that pages are laid out for it."""

import streamlit as st

from dashboard.widgets import history

_SCRIPT = """export default ({data, setStateValue}) => {
  const query = matchMedia("(max-width: 900px)");
  query.onchange = () => {
    window.isLaidOut = () => data.narrow === query.matches;
    if (!window.isLaidOut()) setStateValue("narrow", query.matches);
  };
  query.onchange();
  return () => { query.onchange = null; };
}"""


def _narrow() -> bool | None:
    narrow: bool | None = st.session_state.get("screen", {}).get("narrow")
    return narrow


def measure() -> bool:
    """Have the browser report its width, now and as it changes. Return whether it has yet."""
    report = st.components.v2.component("screen", js=history.SCRIPT + _SCRIPT)
    report(key="screen", data={"narrow": _narrow()}, on_narrow_change=lambda: None)
    return _narrow() is not None


def is_narrow() -> bool:
    return bool(_narrow())
