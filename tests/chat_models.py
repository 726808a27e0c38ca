"""Tiny released models with start tokens and chat templates, and their losses in `transformers`."""

import json
from functools import cache

import tokenizers
import torch
import torch.nn.functional as F

from tests.released_models import VOCAB, make_model, reloaded
from tests.support import prose

SPECIAL = ["<s>", "</s>", "<turn>"]
TEMPLATE = (
    "{{ bos_token }}{% if tools %}<turn>tools\n{{ tools | tojson }}</s>{% endif %}"
    "{% for m in messages %}<turn>{{ m.role }}\n{{ m.content }}"
    "{% for call in m.tool_calls %}{{ call.function | tojson }}{% endfor %}</s>{{ '\n' }}"
    "{% endfor %}"
)


@cache
def _trained():
    own = tokenizers.Tokenizer(tokenizers.models.BPE())
    own.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    own.decoder = tokenizers.decoders.ByteLevel()
    alphabet = own.pre_tokenizer.alphabet()
    trainer = tokenizers.trainers.BpeTrainer(
        vocab_size=VOCAB, special_tokens=SPECIAL, initial_alphabet=alphabet, show_progress=False
    )
    own.train_from_iterator([prose()], trainer)
    return own.to_str()


def make_tokenizer(adds="<s> $A", **keys):
    import transformers

    own = tokenizers.Tokenizer.from_str(_trained())
    numbered = [(text, number) for number, text in enumerate(SPECIAL)]
    own.post_processor = tokenizers.processors.TemplateProcessing(adds, special_tokens=numbered)
    keys = {"bos_token": "<s>", "eos_token": "</s>", "chat_template": TEMPLATE} | keys
    return transformers.PreTrainedTokenizerFast(tokenizer_object=own, **keys)


def make_chat_model(folder, tokenizer=None):
    make_model(folder, eos_token_id=1)
    (tokenizer := tokenizer or make_tokenizer()).save_pretrained(folder)
    return tokenizer


def turns(*texts):
    roles = ("user", "assistant")
    return [{"role": roles[n % 2], "content": text} for n, text in enumerate(texts)]


def write_records(path, records):
    path.write_text("".join(json.dumps(each) + "\n" for each in records))


def window_nats(folder, windows):
    """Return the loss of every token but the first, for each window."""
    model = reloaded(folder)
    return [
        F.cross_entropy(model(ids[None, :-1]).logits[0], ids[1:], reduction="none")
        for ids in map(torch.tensor, windows)
    ]


def mean_loss(folder, windows):
    return torch.cat(window_nats(folder, windows)).mean().item()
