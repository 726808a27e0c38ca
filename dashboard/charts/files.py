"""The files that a figure is saved as: SVG, PDF and PNG images, and its data as CSV."""

import hashlib
import json
import os
import re
from collections.abc import Sequence
from functools import cache
from pathlib import Path
from typing import Any, Literal

from dashboard.charts.figure import Figure

FileFormat = Literal["svg", "pdf", "png", "csv"]
MEDIA_TYPES: dict[FileFormat, str] = {
    "svg": "image/svg+xml",
    "pdf": "application/pdf",
    "png": "image/png",
    "csv": "text/csv",
}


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


def _svg(spec: dict[str, Any]) -> str:
    return str(_renderer().vegalite_to_svg(spec, allowed_base_urls=[]))


def svg(figure: Figure, background: str = "white") -> str:
    """Return the chart alone as SVG."""
    return _svg(figure.spec(background))


def _captioned_svg(figure: Figure, paragraphs: Sequence[str]) -> str:
    """Return the chart as SVG, with its title above it and the paragraphs below."""
    canvas = figure.draw(figure.width)
    for paragraph in paragraphs:
        canvas.height += 6
        canvas.paragraph(paragraph)
    title = {"text": figure.title, "subtitle": figure.banner, "fontSize": 16, "fontWeight": 700}
    return _svg(figure.spec("white") | canvas.spec() | {"title": title})


def _printed_svg(figure: Figure, points: float) -> str:
    """Return the chart as SVG that is so many points wide."""

    def resized(size: re.Match[str]) -> str:
        return f'width="{points:g}" height="{points * int(size[2]) / int(size[1]):.1f}"'

    return re.sub(r'width="(\d+)" height="(\d+)"', resized, svg(figure), count=1)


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
    if form == "pdf":
        return bytes(_renderer().svg_to_pdf(image))
    return bytes(_renderer().svg_to_png(image, ppi=432 if figure.points else 144))
