"""Controls whose values are kept in the page's address, so that a link shows the same view.

Streamlit's own binding leaves defaults out of the address, and silently drops a value that it
cannot find. With either, a link could show other figures than its sender saw.
"""

from collections.abc import Callable, Sequence
from typing import TypeVar
from urllib.parse import quote

import streamlit as st

ACROSS_PAGES = ("example", "suite", "task", "scale", "baseline")
SUBJECT = ("suite", "task", "scale", "model")
LONGEST_IN_ADDRESS = 16_000  # servers refuse much longer requests
Option = TypeVar("Option")


def prefer_controls() -> None:
    """Make the next drawing use the controls' values and not the address. For use in a callback."""
    st.session_state["changed"] = True


class Selections:
    """The controls of one drawing of a page.

    Users' names may appear only in options, which Streamlit shows as plain text.
    """

    def __init__(self, page: str) -> None:
        self._page = page
        self._kept: dict[str, list[str]] = st.session_state.setdefault("kept", {})
        # The address lags behind a control that has just changed, and a change of page empties it.
        self._linked = bool(st.query_params) and not st.session_state.get("changed")
        self._address: dict[str, list[str]] = {}
        self._cleared: list[str] = []
        self.problems: list[str] = []
        self.source = ""
        """A sentence that says where the results come from, if they are not the user's own."""
        st.session_state["selections"] = self

    @staticmethod
    def current() -> "Selections":
        """Return the selections of the page that is being drawn."""
        selections: Selections = st.session_state["selections"]
        return selections

    def subject(self) -> list[str]:
        """Return the names of the selected suite, task and scale, or of the selected model."""
        return [value for key in SUBJECT for value in self._address.get(key, ())]

    def in_words(self) -> list[str]:
        """Return sentences that tell the reader of a downloaded figure what it is about."""
        chosen = [f"{key} {value}" for key in SUBJECT for value in self._address.get(key, ())]
        return [f"Selected on the page: {', '.join(chosen)}. {self.source}".strip()]

    def _slot(self, key: str) -> str:
        return key if key in ACROSS_PAGES else f"{self._page}/{key}"

    def _wanted(self, key: str) -> list[str]:
        """Return the values that the address or an earlier drawing asks for."""
        if key in self._cleared:
            return []
        kept = self._kept.get(self._slot(key), [])
        return st.query_params.get_all(key) if self._linked and _fits_in_address(kept) else kept

    def keep(self, key: str, values: list[str]) -> None:
        """Remember the values that this drawing uses, and put them in the address."""
        self._kept[self._slot(key)] = values
        if _fits_in_address(values):
            self._address[key] = values
        else:
            self.problems.append(
                f"The {key} is too long for the address, so a link will not include it."
            )

    def set(self, key: str, *values: str) -> None:
        """Change a selection from a callback. With no values, it returns to its default."""
        self._kept[self._slot(key)] = list(values)
        prefer_controls()

    def _control(
        self, kind: str, key: str, value: object, resets: Sequence[str] = ()
    ) -> tuple[str, Callable[[], None]]:
        """Give a widget its value, and return its Streamlit key and its callback."""
        # A selection may be typed in one view and chosen from a list in the next.
        name = f"{kind}/{self._page}/{key}"
        # Only a value that is set here is sent to the browser, where it would undo any typing.
        if kind != "text" or st.session_state.get(name) != value:
            st.session_state[name] = value

        def changed() -> None:
            new = st.session_state[name]
            self.set(key, *(new if isinstance(new, list) else [new] if new else []))
            for other in resets:
                self.set(other)

        return name, changed

    def _report_missing(self, label: str, value: str, instead: str) -> None:
        if self._linked:
            self.problems.append(
                f"The link asks for {label.lower()} {value!r:.60}, which is not here. "
                f"This is {instead}."
            )

    def get(self, key: str) -> str:
        """Return a selection that has no control of its own."""
        values = self._wanted(key)[-1:]
        self.keep(key, values)
        return "".join(values)

    def one(
        self,
        label: str,
        key: str,
        options: Sequence[Option],
        default: Option | None = None,
        name: Callable[[Option], str] = str,
        shown: Callable[[Option], str] | None = None,
        resets: Sequence[str] = (),
    ) -> Option:
        """Draw a control that selects one option, and return that option.

        An option is written as `name` in the address and as `shown` in the control. The selections
        in `resets` depend on this one. They are cleared when it changes, whether the visitor
        changed it or the previous option is no longer offered.
        """
        named = {name(option): option for option in options}
        value = next(iter(named)) if default is None else name(default)
        for wanted in self._wanted(key)[-1:]:
            if wanted in named:
                value = wanted
            else:
                self._report_missing(label, wanted, repr(value))
                self._cleared += resets
                for other in resets:
                    self._kept.pop(self._slot(other), None)
        control, changed = self._control("one", key, value, resets)
        st.selectbox(
            label,
            list(named),
            format_func=lambda each: shown(named[each]) if shown and each in named else each,
            key=control,
            on_change=changed,
        )
        self.keep(key, [value])
        return named[value]

    def some(self, label: str, key: str, options: Sequence[str], hint: str = "all") -> list[str]:
        """Draw a control that selects several options, and return them, which may be none."""
        values = []
        for wanted in dict.fromkeys(self._wanted(key)):
            if wanted in options:
                values.append(wanted)
            else:
                self._report_missing(label.removesuffix("s"), wanted, "drawn without it")
        control, changed = self._control("some", key, values)
        st.multiselect(label, options, key=control, on_change=changed, placeholder=hint)
        self.keep(key, values)
        return values

    def text(
        self, label: str, key: str, default: str = "", hint: str = "", height: int | None = None
    ) -> str:
        """Draw a text field and return its text. With a `height`, it has several lines."""
        value = next(reversed(self._wanted(key)), default)
        control, _ = self._control("text", key, value)

        def changed() -> None:  # an emptied field stays empty, whatever its default
            self.set(key, st.session_state[control])

        if height:
            st.text_area(label, key=control, on_change=changed, placeholder=hint, height=height)
        else:
            st.text_input(label, key=control, on_change=changed, placeholder=hint)
        self.keep(key, [value] if value or default else [])
        return value

    def publish(self) -> None:
        """Write the selections to the address, as one step in the browser's history."""
        address = {key: values for key, values in self._address.items() if values}
        if address != {key: st.query_params.get_all(key) for key in st.query_params}:
            st.query_params.from_dict(address)
        st.session_state["changed"] = False


def _fits_in_address(values: Sequence[str]) -> bool:
    return sum(len(quote(value, errors="replace")) for value in values) <= LONGEST_IN_ADDRESS
