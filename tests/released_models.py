"""Tiny random models that `transformers` builds and saves, which serve as released models."""

import json
import re
from functools import cache

import torch
import torch.nn.functional as F

from tests.support import prose
from workers.data.tokens import train_bpe

VOCAB = 300
LLAMA = {
    "vocab_size": VOCAB,
    "hidden_size": 48,
    "intermediate_size": 40,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 16,
    "max_position_embeddings": 128,
    "rms_norm_eps": 1e-2,  # large enough for the wrong epsilon to show
}
GPT2 = {"vocab_size": VOCAB, "n_embd": 48, "n_layer": 2, "n_head": 4, "n_positions": 96}
WORDS = prose().split()
QUESTIONS = [
    {"text": " ".join(WORDS[n : n + 3 + n % 4]), "choices": [*WORDS[n + 7 : n + 9], "far away"]}
    | {"answer": n % 3}
    for n in range(30)
]
QUIZ = """task: quiz
dataset_path: json
dataset_kwargs: {data_files: {train: questions.jsonl, test: questions.jsonl}}
training_split: train
test_split: test
output_type: multiple_choice
doc_to_text: !function wording.ask
doc_to_choice: choices
doc_to_target: answer
metric_list: [{metric: acc}, {metric: acc_norm}]
"""


@cache
def tokenizer_json():
    return train_bpe([prose()], VOCAB).description


def make_model(folder, family="llama", shard=None, seed=0, dtype=torch.float32, **keys):
    """Save and return a model whose weights, gains and biases are all large enough to matter."""
    import transformers

    transformers.logging.disable_progress_bar()
    keys = (GPT2 if family == "gpt2" else LLAMA) | {"bos_token_id": 0, "eos_token_id": 0} | keys
    torch.manual_seed(seed)
    config = transformers.AutoConfig.for_model(family, **keys)
    model = transformers.AutoModelForCausalLM.from_config(config).eval().requires_grad_(False)
    for weight in model.parameters():
        weight += 0.15 * torch.randn_like(weight)
    model.to(dtype).save_pretrained(folder, max_shard_size=shard or "1GB")
    (folder / "tokenizer.json").write_text(tokenizer_json())
    names = {"tokenizer_class": "PreTrainedTokenizerFast", "eos_token": "</s>"}
    (folder / "tokenizer_config.json").write_text(json.dumps(names))
    return reloaded(folder)


def hub_models(suite):
    return set(re.findall(r"model: (\w[\w-]*/[\w.-]+)", suite))


def make_stand_ins(folder, suite):
    """For each model that a suite's text names, make a folder of that name with heads of 64."""
    for name in hub_models(suite):
        heads = 15 if name.endswith("360M") else 9
        sizes = {"num_attention_heads": heads, "num_key_value_heads": heads // 3}
        make_model(folder / name, hidden_size=4 * heads, head_dim=64, **sizes)
        if name.endswith("-Instruct"):
            template = "{% for each in messages %}{{ each.role }}: {{ each.content }}\n{% endfor %}"
            (folder / name / "chat_template.jinja").write_text(template)
    files = {"test.txt": prose(1000)[::-1], "train.txt": prose(9000)}
    files |= {"wikitext-2/test.txt": prose(30000), "wikitext-2/valid.txt": prose(9000)[::-1]}
    for split in ("val", "test"):
        turns = ([{"role": "user", "content": f"{split} {n} {prose(300)}"}] for n in range(40))
        files[f"multi30k/{split}.jsonl"] = "\n".join(json.dumps({"messages": e}) for e in turns)
    for name, text in files.items():
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_text(text)


def reloaded(folder):
    import transformers

    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    return model.eval().requires_grad_(False)


def their_tokenizer(folder):
    import transformers

    return transformers.AutoTokenizer.from_pretrained(folder)


def edit_config(folder, **keys):
    path = folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | keys))


def window_losses(model, stream, context):
    """Return the summed loss and the length of each window of a stream that has its start token."""
    stream = torch.tensor(stream)
    windows = zip(stream[:-1].split(context), stream[1:].split(context), strict=True)
    return [
        (F.cross_entropy(model(x[None]).logits[0], y, reduction="sum").item(), len(y))
        for x, y in windows
    ]


def their_loss(folder, text, context, start=0):
    stream = [start, *their_tokenizer(folder)(text, add_special_tokens=False).input_ids]
    nats, tokens = map(sum, zip(*window_losses(reloaded(folder), stream, context), strict=True))
    return nats / tokens


def write_quiz(folder):
    """Write a multiple-choice task for lm-eval, with its data beside the suite."""
    (folder / "questions.jsonl").write_text("".join(json.dumps(q) + "\n" for q in QUESTIONS))
    (folder / "tasks").mkdir()
    (folder / "tasks" / "quiz.yaml").write_text(QUIZ)
    (folder / "tasks" / "wording.py").write_text("def ask(doc):\n    return doc['text']\n")


def released_keys(folder, **keys):
    """Return the keys of a suite that scores the model in `folder/model`, and write its text."""
    (folder / "test.txt").write_text(prose(500)[::-1])
    return {
        "variants": "[released, {name: short, window: 4}]",
        "scales": "{small: {model: model, context: 32}}",
        "tasks": "{text: {test: test.txt}}",
        "train": "none",
    } | keys
