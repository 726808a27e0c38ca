"""The HTML that the pages and the report share. All text passed in is escaped."""

import re
from collections.abc import Iterable, Mapping, Sequence
from html import escape
from typing import Literal

Kind = Literal["answer", "pointer", "detail", "warning", "notice", "caption", "heading", "section"]
_NUMBER = re.compile(r"[-+]?\d[\d,.]*(e[-+]\d+)?([ %kMGT]|$)")
STYLE = """
.rows { overflow: auto; max-height: 48rem; }
.rows table { width: 100%; border-collapse: collapse; font-size: 0.875rem; }
.rows th, .rows td { padding: 0.3rem 0.6rem; text-align: left; border-bottom: 1px solid #8884; }
.rows th { font-weight: 600; vertical-align: bottom; }
.rows td { white-space: pre; font-variant-numeric: tabular-nums; }
.rows .number { text-align: right; }
p:is(.answer, .detail, .warning, .notice) { margin: 0; padding: 0.35rem 1rem; font-size: 0.9rem;
  border-left: 4px solid; border-radius: 4px; }
p.answer, p.detail { border-color: #0072B2; background: #0072B21c; }
p.answer { padding: 0.6rem 1rem; font-size: 1.05rem; line-height: 1.45; white-space: pre-line; }
p.pointer { margin: 0; font-size: 0.85rem; font-weight: 600; color: #b86e00; }
p.warning { border-color: #E69F00; background: #E69F001c; }
p.notice { border-color: #888; background: #8881; }
p.caption { margin: 0; font-size: 0.82rem; line-height: 1.45; opacity: 0.75; }
p.heading { margin: 0; font-size: 1.15rem; font-weight: 600; }
p.section { margin: 0; font-size: 1.4rem; font-weight: 700; }
.stack p { overflow-wrap: anywhere; }
.stack { display: grid; gap: 0.35rem; grid-template-columns: minmax(0, 1fr); }
pre.text { margin: 0.3rem 0; padding: 0.7rem; font-size: 0.8rem; background: #8881;
  border-radius: 4px; overflow: auto; max-height: 28rem; }
"""


def paragraphs(kind: Kind, texts: Iterable[str]) -> str:
    return stack(f'<p class="{kind}">{escape(text)}</p>' for text in texts)


def stack(parts: Iterable[str]) -> str:
    inner = "".join(parts)
    return inner and f'<div class="stack">{inner}</div>'


def preformatted(text: str) -> str:
    return f'<pre class="text">{escape(text)}</pre>'


def grid(columns: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    """Return a table. Columns that mostly hold numbers are aligned to the right."""

    def is_number(index: int) -> bool:
        texts = [row[index] for row in rows if row[index]]
        numbers = [text for text in texts if _NUMBER.match(text) and len(text) < 40]
        return index > 0 and 2 * len(numbers) > len(texts)

    classes = [' class="number"' if is_number(index) else "" for index in range(len(columns))]

    def line(tag: str, texts: Sequence[str]) -> str:
        cells = zip(classes, texts, strict=True)
        return f"<tr>{''.join(f'<{tag}{kind}>{escape(text)}</{tag}>' for kind, text in cells)}</tr>"

    body = "".join(line("td", row) for row in rows)
    return f'<div class="rows"><table><thead>{line("th", columns)}</thead>{body}</table></div>'


def table(rows: Sequence[Mapping[str, str]]) -> str:
    """Return a table of rows that have the same keys, without its empty columns."""
    columns = [name for name in rows[0] if any(row[name] for row in rows)]
    return grid(columns, [[row[name] for name in columns] for row in rows])
