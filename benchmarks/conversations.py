"""Writes conversations for the study, in which a user asks for one translation after another.

    python -m benchmarks.conversations multi30k

The folder holds Multi30k's `val` and `test` sentences (Elliott and others, 2016), as `val.de.gz`,
`val.en.gz` and so on. It receives `val.jsonl` and `test.jsonl`.
"""

import gzip
import json
import sys
from pathlib import Path

TURNS = 24  # enough to fill a context of 1,024 tokens


def write(folder: Path, split: str) -> None:
    german, english = (
        gzip.decompress((folder / f"{split}.{language}.gz").read_bytes()).decode().splitlines()
        for language in ("de", "en")
    )
    messages = []
    for question, answer in zip(german, english, strict=True):
        messages.append({"role": "user", "content": f"Translate this into English: {question}"})
        messages.append({"role": "assistant", "content": answer})
    starts = range(0, len(messages) - 2 * TURNS + 1, 2 * TURNS)
    records = (json.dumps({"messages": messages[at : at + 2 * TURNS]}) for at in starts)
    (folder / f"{split}.jsonl").write_text("".join(f"{record}\n" for record in records))


if __name__ == "__main__":
    for split in ("val", "test"):
        write(Path(sys.argv[1]), split)
