import pytest

from orchestrator.units import BYTE_UNITS, COUNT_UNITS, read_amount, read_count
from workers.errors import InputError


@pytest.mark.parametrize(
    "text", ["32768", " 32,768 ", "32_768", "32 768", "32\u202f768", "32'768", "32768.0", "+32768"]
)
def test_a_count_may_have_its_thousands_separated(text):
    assert read_count(text) == 32_768


@pytest.mark.parametrize(
    "text",
    [
        "",
        "0",
        "-5",
        "32.768",
        "32.000",
        "3,27",
        "32,7680",
        "0,768",
        "1.3k",
        "32kb",
        "32.000k",
        "many",
        "1e-3",
    ],
)
def test_an_unclear_count_is_refused(text):
    with pytest.raises(InputError, match="positive whole number"):
        read_count(text)


@pytest.mark.parametrize(
    ("text", "count"),
    [("32k", 32_768), ("128 K", 131_072), ("1.5k", 1536), ("1M", 1_048_576), ("8k tokens", 8192)],
)
def test_a_prefix_is_a_power_of_two_as_in_the_names_of_models(text, count):
    assert read_count(text) == count


@pytest.mark.parametrize("text", ["1e99", "1e13", "999999999M"])
def test_an_absurd_count_is_refused(text):
    with pytest.raises(InputError, match="too large"):
        read_count(text)


@pytest.mark.parametrize(
    ("text", "units", "value"),
    [
        ("80GB", BYTE_UNITS, 80 * 10**9),
        ("1.5 gib", BYTE_UNITS, 3 * 2**29),
        ("81,920\u00a0MiB", BYTE_UNITS, 80 * 2**30),
        ("1e9 bytes", BYTE_UNITS, 10**9),
        ("1.2B", COUNT_UNITS, 12 * 10**8),
        ("1e99 GB", BYTE_UNITS, None),
        ("80", BYTE_UNITS, None),
        ("80G", BYTE_UNITS, None),
        ("1,5GB", BYTE_UNITS, None),
        ("2GB", COUNT_UNITS, None),
    ],
)
def test_an_amount_needs_a_known_unit(text, units, value):
    assert read_amount(text, units) == value
