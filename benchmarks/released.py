"""Compares a released model in qkvbench with the same model in `transformers`.

Our figures come from a suite. The others share only the protocol: disjoint windows, with the first
token predicted from the model's start token.
"""

import argparse
import json
import multiprocessing
import re
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory
from typing import Any

import psutil
import torch
import torch.nn.functional as F
import transformers

import qkvbench
from benchmarks import peers
from benchmarks.setups import show, timing_round
from orchestrator.models.loading import StoredModel
from workers.model.cache import storage_bytes
from workers.model.decoder import Decoder

CONTEXT, TIMED_CONTEXT, QUESTIONS, NEW_TOKENS = 1024, 2048, 40, 48
PROMPT = "The history of the transistor begins"


def write_cloze_task(text: str, folder: Path) -> None:
    """Write a multiple-choice task: which of four endings belongs to a sentence of the text?"""
    sentences = [each.split() for each in re.findall(r"[A-Z][^.\n]{60,120}\.", text)][:QUESTIONS]
    endings = [" ".join(words[-4:]) for words in sentences]
    with (folder / "cloze.jsonl").open("w") as file:
        for n, words in enumerate(sentences):
            choices = [endings[(n + 7 * (k - n % 4)) % len(endings)] for k in range(4)]
            print(
                json.dumps({"text": " ".join(words[:-4]), "choices": choices, "answer": n % 4}),
                file=file,
            )
    keys = {"doc_to_text": "text", "doc_to_choice": "choices", "doc_to_target": "answer"}
    keys |= {
        "task": "cloze",
        "dataset_path": "json",
        "test_split": "train",
        "output_type": "multiple_choice",
    }
    data = {"dataset_kwargs": {"data_files": str(folder / "cloze.jsonl")}}
    (folder / "cloze.yaml").write_text(json.dumps(keys | data))


def their_loss(model: Any, tokenizer: Any, text: str) -> float:
    start = tokenizer.eos_token_id if tokenizer.bos_token_id is None else tokenizer.bos_token_id
    stream = torch.tensor(
        [start, *tokenizer(text, add_special_tokens=False, verbose=False).input_ids]
    )
    windows = zip(stream[:-1].split(CONTEXT), stream[1:].split(CONTEXT), strict=True)
    nats = sum(F.cross_entropy(model(x[None]).logits[0], y, reduction="sum") for x, y in windows)
    return float(nats) / (len(stream) - 1)


def their_cloze_scores(model: Any, tokenizer: Any, folder: Path) -> dict[str, float]:
    from lm_eval import evaluate
    from lm_eval.models.huggingface import HFLM
    from lm_eval.tasks import TaskManager

    task = TaskManager(include_defaults=False).load([str(folder / "cloze.yaml")])
    found = evaluate(HFLM(model, tokenizer=tokenizer, batch_size=16), task, bootstrap_iters=0)
    return {name: found["results"]["cloze"][f"{name},none"] for name in ("acc", "acc_norm")}


def loading_peak(run_id: str, db: str) -> float:
    """Return the most memory that loading adds to a new process, over that of the weights."""
    stored, before = StoredModel.find(run_id, db), psutil.Process().memory_info().rss
    weights = storage_bytes(stored.load(device="cpu").module.parameters())
    status = Path("/proc/self/status").read_text()
    return (1024 * int(status.partition("VmHWM:")[2].split()[0]) - before) / weights


def show_speed(name: str, spec: Any) -> None:
    spec, theirs = spec.reshaped(context=TIMED_CONTEXT), []
    ours: list[Any] = []
    for _ in range(3):
        ours += timing_round({name: spec}, [TIMED_CONTEXT], [1], turns=2).values()
        theirs.append(
            [peers.transformers_step_seconds(spec, 1, static) for static in (False, True)]
        )
    step = median(each.step_seconds_p50 for each in ours)
    row = {
        "tokens/s": f"{1 / step:.1f}",
        "roofline": f"{median(t.roofline_fraction for t in ours):.2f}",
    }
    row["against transformers"] = f"{min(map(median, zip(*theirs, strict=True))) / step:.2f}×"
    show(f"Decoding in float32 at batch 1 and context {TIMED_CONTEXT}", [row])


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", help="a name on the hub, such as HuggingFaceTB/SmolLM2-135M")
    parser.add_argument("text", type=Path, help="a UTF-8 file, such as WikiText-2's test split")
    parser.add_argument("--characters", type=int, help="score only this many, from its start")
    arguments = parser.parse_args()
    name, text = arguments.model, arguments.text.read_text("utf-8")[: arguments.characters]
    with TemporaryDirectory() as scratch:
        folder, db = Path(scratch), f"{scratch}/r.db"
        (folder / "test.txt").write_text(text, "utf-8")
        write_cloze_task(text, folder)
        suite = {"variants": "released", "scales": {"s": {"model": name, "context": CONTEXT}}}
        suite["tasks"] = {"t": {"test": "test.txt", "tests": {"cloze": {"lm_eval": "cloze.yaml"}}}}
        (folder / "suite.yaml").write_text(json.dumps(suite))
        run = qkvbench.run(folder / "suite.yaml", db=db, in_process=True).iloc[0]
        cloze, model = (
            qkvbench.downstream_results(db=db),
            qkvbench.load(run.run_id, db=db, device="cpu"),
        )
        ours = {"loss": run.loss, **dict(zip(cloze.metric, cloze.value, strict=True))}
        peer: Any = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
        tokenizer: Any = transformers.AutoTokenizer.from_pretrained(name)
        theirs = {
            "loss": their_loss(peer, tokenizer, text),
            **their_cloze_scores(peer, tokenizer, folder),
        }
        rows = [
            {"figure": key, "qkvbench": f"{ours[key]:.6f}", "transformers": f"{value:.6f}"}
            for key, value in theirs.items()
        ]
        show(f"{name} on {run.scored_tokens:,.0f} tokens of {arguments.text.name}", rows)
        whole = peer.generate(
            **tokenizer(PROMPT, return_tensors="pt"), max_new_tokens=NEW_TOKENS, do_sample=False
        )
        same = tokenizer.decode(whole[0], skip_special_tokens=True) == PROMPT + model.generate(
            PROMPT, NEW_TOKENS
        )
        print(f"{NEW_TOKENS} greedy tokens are {'the same' if same else 'NOT the same'}.")
        with multiprocessing.get_context("spawn").Pool(1) as pool:
            peak = pool.apply(loading_peak, (run.run_id, db))
        print(f"Loading peaks at {peak:.2f} times the weights.")
    assert isinstance(model.module, Decoder)
    if model.module.spec.shape.style == "llama":
        show_speed(name, model.module.spec)


if __name__ == "__main__":
    main()
