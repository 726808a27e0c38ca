"""A page drawn without a browser, and what it holds."""

import json
import re
from html import unescape
from unittest.mock import patch

from streamlit.components.v2.component_manager import BidiComponentManager
from streamlit.testing.v1 import AppTest


def _script(page, db):
    from dashboard.pages import show_page

    show_page(page, db)


class Drawn:
    def __init__(self, page, db, /, **address):
        self.app = AppTest.from_function(_script, args=(page, db and str(db)), default_timeout=300)
        self.app.query_params.update(address)
        self.again()

    def again(self):
        # Looking through every installed package for components takes longer than any page.
        with patch.object(BidiComponentManager, "discover_and_register_components"):
            self.app.run()
        assert not self.app.exception, self.app.exception[0].stack_trace
        return self

    def control(self, label):
        controls = *self.app.selectbox, *self.app.text_input, *self.app.text_area, *self.app.button
        return next(each for each in controls if each.label == label)

    def set(self, label, value):
        self.control(label).set_value(value)
        return self.again()

    @property
    def html(self):
        return "\n".join(each.proto.body for each in self.app.get("html"))

    def texts(self, kind):
        return list(map(unescape, re.findall(f'<p class="{kind}">(.*?)</p>', self.html, re.DOTALL)))

    @property
    def rows(self):
        """Of the last table."""
        head, *body = (
            list(map(unescape, re.findall("<t[hd].*?>(.*?)</t[hd]>", row, re.DOTALL)))
            for row in self.html.rpartition("<table>")[2].split("<tr>")[1:]
        )
        return [dict(zip(head, row, strict=True)) for row in body]

    @property
    def charts(self):
        """By title."""
        drawn = (each.proto for each in self.app.get("vega_lite_chart"))
        return {chart.alt: json.loads(chart.spec) for chart in drawn}

    def marks(self, title):
        return marks(self.charts[title])


def marks(spec):
    """The rows of the layers that a reader can point at."""
    if "layer" in spec:
        return [row for layer in spec["layer"] for row in marks(layer)]
    described = spec["encoding"].get("description", {}).get("field") == "tip"
    return json.loads(spec["data"]["values"]) if described else []
