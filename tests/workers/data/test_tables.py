import gzip
import json

import datasets
import pandas as pd
import pytest

from tests.workers.data.corpora import load, reference, write_files

# Each of these is something that a careless reader would change.
AWKWARD = ['say "no", then;\n\ngo\t|', "NA", "007", "1.50", "null", " é ", "", "text", "=1+1"]
TEXTS = [f"document {n}" for n in range(30)] + AWKWARD
FRAME = pd.DataFrame({"id": range(len(TEXTS)), "text": [text or None for text in TEXTS]})
CSV = FRAME.to_csv(index=False)
RECORDS = [{"id": n, "text": text} for n, text in enumerate(TEXTS)]

SAVED = {
    "plain.csv": CSV,
    "with-index.CSV": FRAME.to_csv(),
    "excel.csv": FRAME.to_csv(index=False, lineterminator="\r\n").encode("utf-8-sig"),
    "semicolons.csv": FRAME.to_csv(index=False, sep=";") + ";\n  \n;\n",
    "loose-header.csv": "\n" + CSV.replace("id,text", "ID,Text ", 1),
    "all-quoted.csv": FRAME.to_csv(index=False, quoting=1),
    "one-column.csv": FRAME[["text"]].to_csv(index=False),
    "joined.csv": FRAME[:9].to_csv() + FRAME[9:].to_csv(),
    "a.csv.gz": gzip.compress(CSV.encode()),
    "a.tsv": FRAME.to_csv(index=False, sep="\t"),
    "list.json": FRAME.to_json(orient="records"),
    "indented.json": json.dumps(RECORDS, indent=2),
    "null.jsonl": FRAME.to_json(orient="records", lines=True),
    "nan.jsonl": "\n".join(map(json.dumps, FRAME.to_dict("records"))),
    "a.parquet": FRAME.to_parquet(),
    "a.parquet.gzip": FRAME.to_parquet(compression="gzip"),  # as the manual of pandas names it
    "a.parquet.gz": gzip.compress(FRAME.to_parquet()),
}


@pytest.mark.parametrize("name", SAVED)
def test_every_way_to_save_a_table_gives_the_same_documents(tmp_path, name):
    write_files(tmp_path, {name: SAVED[name]})
    assert load(tmp_path, name).data == reference(tmp_path, TEXTS)


def test_both_arrow_formats_give_the_same_documents(tmp_path):
    FRAME.to_feather(tmp_path / "a.feather", chunksize=7)
    datasets.Dataset.from_pandas(FRAME).save_to_disk(tmp_path / "saved", num_shards=2)
    found = {load(tmp_path, name).data for name in ("a.feather", "saved")}
    assert found == {reference(tmp_path, TEXTS)}


def test_a_csv_file_may_have_another_encoding_another_column_and_long_cells(tmp_path):
    texts = ["long " * 30_000, "LONG " * 30_000, *TEXTS]
    pd.DataFrame({"body": texts}).to_csv(tmp_path / "a.csv", sep="\t", encoding="utf-16")
    found = load(tmp_path, "a.csv", encoding="utf-16", field="body")
    assert found.data == reference(tmp_path, texts)


@pytest.mark.parametrize("name", ["plain.csv", "a.tsv", "null.jsonl", "list.json", "a.parquet"])
def test_the_hub_s_loaders_give_the_same_documents(tmp_path, name):
    write_files(tmp_path, {f"hub/{name}": SAVED[name]})
    assert load(tmp_path, f"hf:{tmp_path}/hub", tokens=10**6).data == reference(tmp_path, TEXTS)
