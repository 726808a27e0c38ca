"""The headline of an error, from tracebacks that Python itself writes."""

import traceback

import pytest
from ray.exceptions import RayTaskError

from workers.errors import headline


def traceback_of(source):
    try:
        exec(source, {})
    except Exception:
        return traceback.format_exc()


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        ("1 / 0", "ZeroDivisionError: division by zero"),
        ("raise OSError('no space\\nSee the manual.\\n')", "OSError: no space See the manual."),
        ("raise KeyError", "KeyError"),
        ("raise ImportError('\\nit needs a library')", "ImportError: it needs a library"),
        ("raise OSError('loading:\\n\\tsize mismatch')", "OSError: loading: size mismatch"),
        ("e = OSError('cause'); e.add_note('a note'); raise e", "OSError: cause a note"),
        ("def f(): f()\nf()", "RecursionError: maximum recursion depth exceeded"),
        ("compile('x = (', 'plugin.py', 'exec')", "SyntaxError: '(' was never closed"),
        (
            "raise OSError('no model') from KeyError('rope')",
            "OSError: no model (after KeyError: 'rope')",
        ),
        (
            "try: {}['a']\nexcept KeyError:\n try: 1 / 0\n finally: raise OSError('clean-up')",
            "OSError: clean-up (after KeyError: 'a')",
        ),
        (
            "try: 1 / 0\nexcept Exception as e: raise ExceptionGroup('ranks', [e]) from None",
            "ExceptionGroup: ranks (1 sub-exception) ZeroDivisionError: division by zero",
        ),
    ],
)
def test_a_traceback_is_headlined_by_its_exception_and_what_began_it(source, expected):
    assert headline(traceback_of(source)) == expected


def test_a_traceback_inside_a_message_keeps_its_cause():
    inner = traceback_of("raise OSError('no space\\nSee the manual.')")
    for error in (str(RayTaskError("job", inner, OSError())), f"the check failed: {inner}"):
        assert "OSError: no space" in headline(error)
        assert "File" not in headline(error)


def test_a_long_message_loses_its_end_but_never_its_first_line():
    assert headline("the cause\n" + "advice\n" * 1000).startswith("the cause advice")
    assert len(headline("the cause\n" + "advice\n" * 1000)) < 400
    assert headline("word " * 200) == ("word " * 200).strip()
    assert headline(None) == ""
