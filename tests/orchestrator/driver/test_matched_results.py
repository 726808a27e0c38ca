"""What `match: cache` chose, and what it missed, is stored and shown with the results."""

import qkvbench
from tests.suites import cli, write_suite


def test_the_choice_and_a_near_miss_show_with_the_results(tmp_path, new_store):
    variants = "[gqa-2, mla, {name: near, kind: mla, latent: 27}]"
    db, suite = new_store(), write_suite(tmp_path, variants=variants, match="cache", seeds="0")
    done = cli("run", suite, "--in-process", "--db", db)
    assert 'mla at scale "tiny": latent: 28 gives the cache of gqa-2' in done.err
    shown = " ".join(cli("results", "--db", db).out.split())
    assert "Sizes chosen to match the cache: mla (latent: 28)." in shown
    assert "Not matched, the cache is 3.12% smaller than that of gqa-2: near." in shown
    rows = qkvbench.query("SELECT matched, notes FROM comparisons ORDER BY variant", db=db)
    assert list(rows.matched) == ["none", "latent: 28", "none"]
    assert ["not matched" in notes for notes in rows.notes] == [False, False, True]
