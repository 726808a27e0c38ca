"""What a reader can see of a chart, judged from the marks that Vega drew."""

import math
from itertools import combinations
from unittest.mock import patch

import numpy as np

from dashboard.charts import files
from dashboard.report.document import ReportDocument, ReportOptions


def report_figures(gallery, suite, **options):
    """Return the figures of a suite's report, by their names."""
    report = ReportDocument(gallery, ReportOptions(**options))
    with patch.object(files, "svg", return_value=""):
        report.add(gallery.catalog.suites[suite])
    return report.figures


def _marks(mark, left=0, top=0):
    """Yield the kind and the visible items of each mark, in the pixels of the whole chart."""
    items = [
        item | {"x": left + (item.get("x") or 0), "y": top + (item.get("y") or 0)}
        for item in mark["items"]
        if item.get("opacity", 1)
    ]
    if mark["marktype"] != "group":
        yield mark["marktype"], items
        return
    for group in items:
        for inner in group.get("items", ()):
            yield from _marks(inner, group["x"], group["y"])


class Scene:
    def __init__(self, figure):
        drawn = files._renderer().vegalite_to_scenegraph(figure.spec())
        self.width, self.marks = drawn["width"], list(_marks(drawn["scenegraph"]))
        self.variants = sorted({row["variant"] for row in figure.rows}, key=len, reverse=True)
        self.texts = self.items("text")

    def items(self, kind):
        return [item for own, items in self.marks if own == kind for item in items]

    def owned(self, kind):
        """Return the items of a kind that have a tooltip, each with the variant that it names."""
        tips = [item for item in self.items(kind) if "description" in item]
        return [(next(filter(i["description"].startswith, self.variants), ""), i) for i in tips]

    def hidden(self):
        """Return a sentence for each variant that has no name, and each covered mark or line."""
        named = {str(item["text"]).partition(" at ")[0] for item in self.texts}
        ends = [text.split("…") for text in named if "…" in text]
        found = [
            f"{name} is not named"
            for name in self.variants
            if name not in named
            and not any(name.startswith(a) and name.endswith(b) for a, b in ends)
        ]
        found += [
            f"{one} covers {other}"
            for (one, a), (other, b) in combinations(self.owned("symbol"), 2)
            if one != other and math.dist((a["x"], a["y"]), (b["x"], b["y"])) < 6
        ]
        lines = [
            np.array(sorted((item["x"], item["y"]) for item in items)).T
            for kind, items in self.marks
            if kind == "line" and items[1:]
            if items[0]["strokeWidth"] > 1.5 and items[0].get("opacity", 1) > 0.5  # not a guide
        ]
        for (xs, ys), (other_xs, other_ys) in combinations(lines, 2):
            along = np.linspace(xs[0], xs[-1], 50)
            apart = np.interp(along, xs, ys) - np.interp(along, other_xs, other_ys, np.nan, np.nan)
            if np.mean(abs(apart) < 2) > 0.5:
                found.append(f"a line covers the one that starts at {xs[0]:.0f}, {ys[0]:.0f}")
        drawn = {name for kind in ("symbol", "rect") for name, _ in self.owned(kind)}
        if len(drawn) < len(self.variants) > len(lines):
            found.append(f"{set(self.variants) - drawn} have no mark")
        return found
