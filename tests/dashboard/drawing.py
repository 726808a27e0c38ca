"""A page drawn without a browser, and what it holds."""

import base64
import json
import re
from html import unescape
from unittest.mock import patch

from streamlit.components.v2.component_manager import BidiComponentManager
from streamlit.testing.v1 import AppTest

from dashboard.pages import TITLES

TRADEOFF = "Perplexity against cache"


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

    def download(self, title, form):
        """Click a figure's download button, and return the file's name and content."""
        next(each for each in self.app.button if str(each.key).endswith(f"/{title}.{form}")).click()
        file = json.loads(re.search(r"\((\{.*\})\)</script>", self.again().html)[1])
        return file["name"], base64.b64decode(file["url"].partition(",")[2])

    @property
    def html(self):
        return "\n".join(each.proto.body for each in self.app.get("html"))

    def texts(self, kind):
        return list(map(unescape, re.findall(f'<p class="{kind}">(.*?)</p>', self.html, re.DOTALL)))

    @property
    def rows(self):
        """The rows of the last table."""
        head, *body = (
            list(map(unescape, re.findall("<t[hd].*?>(.*?)</t[hd]>", row, re.DOTALL)))
            for row in self.html.rpartition("<table>")[2].split("<tr>")[1:]
        )
        return [dict(zip(head, row, strict=True)) for row in body]

    @property
    def charts(self):
        """The charts' specs, by title."""
        drawn = (each.proto for each in self.app.get("vega_lite_chart"))
        return {chart.alt: json.loads(chart.spec) for chart in drawn}

    def marks(self, title):
        return marks(self.charts[title])


def every_page(db):
    return {page: Drawn(page, db) for page in TITLES}


def layers(spec):
    return (
        [each for layer in spec["layer"] for each in layers(layer)] if "layer" in spec else [spec]
    )


def marks(spec):
    """Return the rows of the layers that have tooltips."""
    return [
        row
        for layer in layers(spec)
        if layer["encoding"].get("description", {}).get("field") == "tip"
        for row in json.loads(layer["data"]["values"])
    ]


def words(spec):
    """Return the texts that a chart draws."""
    rows = (row for layer in layers(spec) for row in json.loads(layer["data"]["values"]))
    return [row["words"] for row in rows if "words" in row]
