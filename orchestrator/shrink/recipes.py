"""The shell commands that switch a candidate on in its engine, and that confirm it there."""

import re
from collections.abc import Iterator
from pathlib import PurePath
from shlex import quote

from orchestrator.shrink.candidates import CONVERSION, TRANSFORMERS, Candidate
from orchestrator.sizing.engines import ENGINES, LLAMA_CPP
from orchestrator.suite.question import Question

CONFIRMING_WINDOWS = 4
TIMED_TOKENS = 16


def flags_of(candidate: Candidate, run_id: str, db: str) -> str:
    """Return the engine's flags, or the argument of `generate`."""
    if candidate.engine in ENGINES:
        return ENGINES[candidate.engine].flags(candidate.layout)
    cache = f"cache=qkvbench.Cache(model, run={run_id!r}, db={db!r})"
    return "" if CONVERSION in candidate.needs else cache


def _llama_cpp(candidate: Candidate, folder: str, gguf: str, text: str) -> Iterator[str]:
    flags, context, model = (
        LLAMA_CPP.flags(candidate.layout),
        candidate.context,
        f"-m {quote(gguf)}",
    )
    keys, values = LLAMA_CPP.types(candidate.layout)
    yield f"python convert_hf_to_gguf.py {quote(folder)} --outtype f16 --outfile {quote(gguf)}"
    yield f"llama-server {model} -c {context} {flags}"
    yield "# To confirm its KL, and to time it beside f16, in llama.cpp itself:"
    if text == Question().text:
        yield f"# First save at least {2 * context:,} tokens of plain text as {text}."
    perplexity = f"llama-perplexity {model} -c {context} --kl-divergence-base base.kld"
    yield f"{perplexity} -f {quote(text)} --chunks {CONFIRMING_WINDOWS}"
    yield f"{perplexity} --kl-divergence {flags}"
    bench = f"llama-bench {model} -p 0 -n {TIMED_TOKENS} -d {max(0, context - TIMED_TOKENS)} -fa 1"
    yield bench
    yield f"{bench} -ctk {keys} -ctv {values}"
    if ollama := LLAMA_CPP.ollama(candidate.layout):
        yield "# In Ollama, with a model that is created from this GGUF:"
        yield f"{ollama} ollama serve"


def commands_for(
    candidate: Candidate, location: str, question: Question, run_id: str, db: str
) -> Iterator[str]:
    """`location` is the model's folder or hub name, and the run has the candidate's weights."""
    is_local = PurePath(location).is_absolute()
    name, _, revision = location.removeprefix("hf:").partition("@")
    stem = "./" + re.sub(r"[^\w.-]", "-", PurePath(location if is_local else name).name)
    source = [location] if is_local else [name, *(["--revision", revision] if revision else [])]
    balanced, converted = candidate.model.balanced, CONVERSION in candidate.needs
    if balanced or converted or question.adapter:
        stem += "-balanced" if balanced else f"-{candidate.name}" if converted else "-merged"
        yield f"qkvbench save {run_id} {quote(stem)} --db {quote(db)}"
        source, is_local = [stem], True
    model = " ".join(map(quote, source))
    flags = flags_of(candidate, run_id, db)
    if candidate.engine == TRANSFORMERS:
        named = ", ".join([repr(source[0]), *(f"revision={each!r}" for each in source[2:])])
        yield f"# In Python: model = transformers.AutoModelForCausalLM.from_pretrained({named})"
        if flags:
            yield f"# and then: model.generate(**inputs, {flags})"
    elif candidate.engine == LLAMA_CPP.name:
        yield "# If you have no GGUF of these weights yet, make it with llama.cpp's converter."
        if not is_local:
            yield f"hf download {model} --local-dir {quote(stem)}"
        folder = source[0] if is_local else stem
        yield from _llama_cpp(candidate, folder, f"{stem}.gguf", question.text)
    else:
        yield f"vllm serve {model} {flags}"
