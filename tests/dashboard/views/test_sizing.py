import json

from tests.dashboard.drawing import Drawn
from tests.dashboard.stores import (
    LLAMA_8B,
)


def test_sizing_gives_the_known_cache_of_llama_3_and_says_that_it_is_computed(tmp_path):
    asked = {"config": json.dumps(LLAMA_8B), "context": "8192", "weights": "16GB"}
    page = Drawn("sizing", tmp_path / "none.db", model="a config.json", **asked)
    token = 32 * 2 * 8 * 128 * 2
    assert [tile.value for tile in page.app.metric] == [
        str(64 * 10**9 // 2**30),
        "1 GiB",
        f"{64 * 10**9 // token:,}",
        f"{3.35e12 / (16e9 + 2**30):.0f}",
    ]
    assert {row["model"]: row["share"] for row in page.rows}["mha"] == "400.0%"
    assert page.texts("notice")[0].startswith("Computed, not measured")
    assert {chart["title"] for chart in page.charts.values()} == {"Computed, not measured"}


def test_a_batch_that_does_not_fit_gets_a_warning_and_no_ceiling(tmp_path):
    asked = {"config": json.dumps(LLAMA_8B), "context": "32,768", "batch": "17", "weights": "16GB"}
    page = Drawn("sizing", tmp_path / "none.db", model="a config.json", **asked)
    assert page.app.metric[-1].value == "does not fit"  # 17 times 4 GiB is more than 64 GB
    assert page.texts("warning")[0].startswith("Warning:")
    assert "Warning:" in page.download("Cache by variant", "svg")[1].decode()


def test_the_usual_formats_have_rows_and_another_variant_can_be_typed(tmp_path):
    def fitting(variant):
        asked = {"config": json.dumps(LLAMA_8B), "context": "8192", "variant": variant}
        page = Drawn("sizing", tmp_path / "none.db", model="a config.json", **asked)
        return {row["model"]: row["sequences that fit"] for row in page.rows}

    rows = fitting("q5_1")
    for name, bits in {"q8_0": 8.5, "q5_1": 6, "q4_0": 4.5, "fp8": 8, "int4": 5}.items():
        assert rows[name] == str(int(80e9 / 2**30 * 16 / bits))
    assert fitting("{window: 4096}")["variant"] == str(int(80e9 / 2**29))
