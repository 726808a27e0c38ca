"""A figure's files, made in new processes that are offered different fonts."""

import os
import subprocess
import sys

SCRIPT = """
import hashlib, os, re
from dashboard.charts import files, tables
from dashboard.charts.figure import Figure

cell = {"row": "gqa 🚀 中文", "column": "a", "text": "1", "tip": "", "colour": "red", "strength": 1}
figure, before = Figure("🚀", lambda width: tables.grid([cell], "x", width), [], ""), {**os.environ}
svg, png, pdf = (files.content(figure, form, ["αЖ 🚀"]) for form in ("svg", "png", "pdf"))
assert "gqa 🚀 中文" in svg.decode() and os.environ == before
fonts = {name.decode() for name in re.findall(rb"/FontName /[A-Z]+\\+([A-Za-z]+)", pdf)}
print(hashlib.sha256(svg + png).hexdigest(), *fonts)
"""


def test_a_figure_is_the_same_with_and_without_the_machine_s_fonts(tmp_path):
    (none := tmp_path / "fonts.conf").write_text(f"<fontconfig><dir>{tmp_path}</dir></fontconfig>")
    with_fonts, without = (
        subprocess.check_output([sys.executable, "-c", SCRIPT], env=os.environ | own, text=True)
        for own in ({}, {"FONTCONFIG_FILE": str(none)})
    )
    assert with_fonts == without
    assert with_fonts.split()[1:] == ["LiberationSans"]
