"""Compiles LaTeX as a paper would, and reads back what came out."""

import re
import subprocess

# ACL's columns are 7.7 cm wide, and its type is 11 pt.
ACL = r"""\documentclass[twocolumn,11pt]{article}
\setlength{\textwidth}{16cm}\setlength{\columnsep}{0.6cm}
\begin{document}
%s
\end{document}
"""


def faults(log):
    """Return TeX's complaints about boxes that are too full, lost characters and labels."""
    return re.findall(r"Overfull.*|Missing character.*|.*multiply defined|.*Float too large.*", log)


def compiled(pdflatex, folder, body):
    """Compile the body in ACL's narrow columns, with no package, and return TeX's complaints."""
    (folder / "paper.tex").write_text(ACL % body, "ascii")
    command = [pdflatex, "-halt-on-error", "-interaction=nonstopmode", "paper.tex"]
    done = subprocess.run(command, cwd=folder, capture_output=True, text=True, errors="replace")
    assert done.returncode == 0, done.stdout
    return faults((folder / "paper.log").read_text(errors="replace"))
