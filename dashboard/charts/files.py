"""The files that a figure is saved as: SVG, PDF and PNG images, and its data as CSV."""

import hashlib
import json
import os
import re
from collections.abc import Sequence
from functools import cache
from html import escape
from pathlib import Path
from typing import Any, Literal
from xml.etree import ElementTree

from dashboard.charts.figure import FONT, Figure
from dashboard.charts.text import wrapped

FileFormat = Literal["svg", "pdf", "png", "csv"]
MEDIA_TYPES: dict[FileFormat, str] = {
    "svg": "image/svg+xml",
    "pdf": "application/pdf",
    "png": "image/png",
    "csv": "text/csv",
}
MARGIN, LINE_HEIGHT, TITLE_HEIGHT, MIN_WIDTH = 12, 16, 34, 480


def file_name(*parts: str) -> str:
    """Return a name that is safe on any file system, whatever characters the parts contain."""
    # Each part is cut on its own, so that a long suite name cannot push the title out.
    slugs = ("-".join(re.findall(r"[a-z0-9]+", part.lower()))[:40] for part in parts)
    return "-".join(filter(None, slugs)) or "figure"


def fingerprint(*contents: object) -> str:
    """Return a short hash, which keeps the file names of different views apart."""
    return hashlib.sha256(json.dumps(contents).encode()).hexdigest()[:6]


@cache
def _renderer() -> Any:
    """Return `vl_convert` with only its bundled font, so that every machine draws the same figure.

    It reads the list of the machine's fonts once, when it first draws text.
    """
    import vl_convert

    before = os.environ.get("FONTCONFIG_FILE")
    os.environ["FONTCONFIG_FILE"] = str(Path(__file__).with_name("fonts.conf"))
    vl_convert.svg_to_png('<svg xmlns="http://www.w3.org/2000/svg"><text>a</text></svg>')
    if before is None:
        os.environ.pop("FONTCONFIG_FILE", None)
    else:
        os.environ["FONTCONFIG_FILE"] = before
    return vl_convert


def svg(figure: Figure, background: str = "white") -> str:
    """Return the chart alone as SVG."""
    return str(_renderer().vegalite_to_svg(figure.spec(background), allowed_base_urls=[]))


def _captioned_svg(figure: Figure, paragraphs: Sequence[str]) -> str:
    """Return the chart as SVG, with its title above it and the paragraphs below."""
    chart = svg(figure)
    size = ElementTree.fromstring(chart).attrib
    width = max(MIN_WIDTH, int(size["width"]))
    y, lines = TITLE_HEIGHT + int(size["height"]), []
    for paragraph in paragraphs:
        y += LINE_HEIGHT // 3
        for line in wrapped(paragraph, width):
            y += LINE_HEIGHT
            lines.append(f'<text x="{MARGIN}" y="{y}">{escape(line)}</text>')
    width, height = width + 2 * MARGIN, y + MARGIN
    return (
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{width}" height="{height}" '
        f'viewBox="0 0 {width} {height}" font-family="{FONT}" font-size="12">'
        f'<rect width="{width}" height="{height}" fill="white"/>'
        f'<text x="{MARGIN}" y="24" font-size="16" font-weight="bold">{escape(figure.title)}</text>'
        f'<g transform="translate({MARGIN} {TITLE_HEIGHT})">{chart}</g>\n'
        + "\n".join(lines)
        + "</svg>"
    )


def _printed_svg(figure: Figure, points: float) -> str:
    """Return the chart as SVG that is so many points wide. The renderer takes a pixel for a point."""
    chart = svg(figure)
    size = ElementTree.fromstring(chart).attrib
    height = points * int(size["height"]) / int(size["width"])
    sized = f'width="{points}" height="{height:.1f}"'
    return re.sub(r'width="\d+" height="\d+"', sized, chart, count=1)


def content(figure: Figure, form: FileFormat, paragraphs: Sequence[str] = ()) -> bytes:
    """Return a figure's file. With `paragraphs`, an image also shows them and the title."""
    if form == "csv":
        return figure.csv().encode()
    if figure.points:
        image = _printed_svg(figure, figure.points)
    else:
        image = _captioned_svg(figure, paragraphs) if paragraphs else svg(figure)
    if form == "svg":
        return image.encode()
    renderer = _renderer()
    return bytes(renderer.svg_to_pdf(image) if form == "pdf" else renderer.svg_to_png(image, 2))
