"""The engines that serve models: which caches each one runs, and the flags that ask for them.

An engine is asked about a `CacheLayout` whose slots have their formats. A layout does not tell
whether a variant has also changed the model's heads or windows, so the caller must check that.
"""

from abc import ABC, abstractmethod
from itertools import product

from workers.cache.formats import FORMATS
from workers.spec.cache import CacheLayout
from workers.spec.method import CacheFormats, in_formats

Cache = str | CacheFormats
OLLAMA_TYPES = "f16", "q8_0", "q4_0"
FAST_IN_CUDA = "f16", "q8_0", "q4_0"  # and only where keys and values have the same type
NARROWEST_VLLM_HEAD = 32
# The causal families of `transformers` that llama.cpp's converter takes, as of its commit f5e6915.
LLAMA_CPP_FAMILIES = """
    afmoe apertus arcee bamba beam bitnet bloom cohere cohere2 cohere2_moe dbrx deepseek_v2
    deepseek_v3 deepseek_v32 deepseek_v4 dots1 dots3_note ernie4_5 ernie4_5_moe exaone exaone4
    exaone_moe falcon falcon_h1 flint gemma gemma2 gemma3 gemma3n gemma4 gemma4_unified glm glm4
    glm4_moe glm4_moe_lite glm_moe_dsa gpt2 gpt_bigcode gpt_neox gpt_oss granite granite_swa
    granitemoe granitemoe_swa granitemoehybrid granitemoeshared hrm hunyuan_v1_dense hunyuan_v1_moe
    hy_v3 hy_v4 inkling2 inkling2_loop internlm3 iquestcoder jais2 jamba kimi_linear kolibri1 laguna
    lfm2 lfm2_moe lfm3 llama llama4 mellum mimo_v2_flash minicpm3 minimax_m2 minimax_m3_vl
    ministral3 mistral mixtral mpt nemotron nemotron_h olmo olmo2 olmo3 olmoe param2moe phi phi3
    phimoe qwen2 qwen2_moe qwen3 qwen3_5 qwen3_5_moe qwen3_moe qwen3_next qwen4_exp sarvam_mla
    sarvam_moe seed_oss smollm3 solar_open stablelm starcoder2 youtu zaya
""".split()


def _formats(layout: CacheLayout, *names: str) -> set[str | None]:
    """Return the formats of the slots of these names, or of all that have rows for tokens."""
    slots = (slot for slot in layout.slots if slot.can_be_packed)
    return {slot.format for slot in slots if slot.name in names or not names}


class Engine(ABC):
    name: str
    """What `--engine` and a format call it."""
    title: str
    version: str
    """The version whose source the formats follow."""

    @property
    def formats(self) -> list[str]:
        return [name for name, form in FORMATS.items() if form.engine == self.name]

    def offers(self, layout: CacheLayout, model_type: str = "") -> dict[Cache, CacheLayout]:
        """Return each value of `cache` that it runs in all layers of a model, with its layout."""
        offers: dict[Cache, CacheLayout] = {}
        for keys, values in product(self.formats, repeat=2):
            cache: Cache = keys if keys == values else CacheFormats(keys=keys, values=values)
            packed = layout.replace(layers=tuple(in_formats(e, cache) for e in layout.layers))
            has_rows = _formats(layout) if keys == values else _formats(layout, "value")
            if has_rows and self.runs(packed, model_type):
                offers[cache] = packed
        return offers

    def runs(self, layout: CacheLayout, model_type: str = "") -> bool:
        return self.refusal(layout, model_type) is None

    def refusal(self, layout: CacheLayout, model_type: str = "") -> str | None:
        """Say why it does not run this cache, in a clause that follows "because"."""
        if foreign := _formats(layout) - {None, *self.formats}:
            return f"{self.title} has no format {min(map(str, foreign))}"
        if any(slot.is_tiered for slot in layout.slots):
            return f"{self.title} keeps no exact tokens beside a format, and evicts none"
        for slots in layout.layers:
            names = {slot.name for slot in slots if slot.growth != "fixed"}
            if names not in ({"key", "value"}, {"latent"}, set()) or any(e.sinks for e in slots):
                return f"{self.title} does not store this model's layers as they are counted here"
        misfits = filter(None, (slot.misfit for slot in layout.slots))
        return next(misfits, None) or self._own_refusal(layout, model_type)

    @abstractmethod
    def _own_refusal(self, layout: CacheLayout, model_type: str) -> str | None: ...

    @abstractmethod
    def flags(self, layout: CacheLayout) -> str:
        """Return the flags that ask for a cache that it runs. Its default needs none."""

    @abstractmethod
    def slowdown(self, layout: CacheLayout) -> str | None:
        """Return a sentence of warning, if its usual builds run this cache slowly."""

    def fault(self, layout: CacheLayout, model_type: str) -> str | None:
        """Return a warning, if its `version` is known to fail with this cache in such a model."""
        return None


class LlamaCpp(Engine):
    name, title, version = "llama.cpp", "llama.cpp", "b9222"

    def types(self, layout: CacheLayout) -> tuple[str, str]:
        """Return the types of the keys and the values. It wants a latent's type named for both."""
        keys = next(iter(_formats(layout, "key", "latent")), None)
        return keys or "f16", next(iter(_formats(layout, "value")), keys) or "f16"

    def _own_refusal(self, layout: CacheLayout, model_type: str) -> str | None:
        if model_type and model_type.removesuffix("_text") not in LLAMA_CPP_FAMILIES:
            return f"llama.cpp's converter does not know the model type {model_type}"
        if len(_formats(layout, "key", "latent")) > 1 or len(_formats(layout, "value")) > 1:
            return "llama.cpp has one type for the keys of all layers, and one for their values"
        return None

    def flags(self, layout: CacheLayout) -> str:
        keys, values = self.types(layout)
        return "" if keys == values == "f16" else f"-fa on -ctk {keys} -ctv {values}"

    def slowdown(self, layout: CacheLayout) -> str | None:
        keys, values = self.types(layout)
        if keys == values and keys in FAST_IN_CUDA:
            return None
        if "iq4_nl" in (keys, values):
            return "llama.cpp has no CUDA attention kernel for iq4_nl, so it is slow on a GPU."
        return (
            f"llama.cpp's default CUDA builds are slow with {keys} keys and {values} values; "
            "build it with -DGGML_CUDA_FA_ALL_QUANTS=ON."
        )

    def fault(self, layout: CacheLayout, model_type: str) -> str | None:
        if model_type != "granitemoe" or "f16" in self.types(layout):
            return None
        return (
            f"With quantised keys and values, llama.cpp {self.version} aborts when it loads "
            "Granite 3.1 1B, which is of this family. If yours does, double the limit in "
            "graph_max_nodes (src/llama-context.cpp), and build it again."
        )

    def ollama(self, layout: CacheLayout) -> str | None:
        """Return the environment with which Ollama keeps this cache, if it has such a setting."""
        keys, values = self.types(layout)
        if keys != values or keys not in OLLAMA_TYPES:
            return None
        return f"OLLAMA_FLASH_ATTENTION=1 OLLAMA_KV_CACHE_TYPE={keys}"


class Vllm(Engine):
    name, title, version = "vllm", "vLLM", "0.36"

    def _own_refusal(self, layout: CacheLayout, model_type: str) -> str | None:
        layers = ({slot.format for slot in slots if slot.can_be_packed} for slots in layout.layers)
        if len(_formats(layout) - {None}) > 1 or any(len(each) > 1 for each in layers):
            return "vLLM has one dtype for all keys and values, and can only skip whole layers"
        if _formats(layout, "latent") - {None, "fp8"}:
            return "vLLM has no per_token_head dtype for a latent"
        if any(slot.format and slot.width < NARROWEST_VLLM_HEAD for slot in layout.slots):
            return f"vLLM needs heads of at least {NARROWEST_VLLM_HEAD} numbers"
        return None

    def flags(self, layout: CacheLayout) -> str:
        if not (dtypes := _formats(layout) - {None}):
            return ""
        skipped = " ".join(
            str(number)
            for number, slots in enumerate(layout.layers)
            if any(slot.can_be_packed and not slot.format for slot in slots)
        )
        flags = f"--kv-cache-dtype {dtypes.pop()}"
        return f"{flags} --kv-cache-dtype-skip-layers {skipped}" if skipped else flags

    def slowdown(self, layout: CacheLayout) -> str | None:
        if _formats(layout) <= {None, "fp8"}:
            return None
        return "In vLLM only the Triton attention backend reads this dtype, so it may be slower."


LLAMA_CPP, VLLM = LlamaCpp(), Vllm()
ENGINES: dict[str, Engine] = {each.name: each for each in (LLAMA_CPP, VLLM)}


def engine_refusal(layout: CacheLayout, model_type: str = "") -> str | None:
    """Say why a cache does not run in the engine whose format it has, if that is so."""
    owners = (each for each in ENGINES.values() if _formats(layout) & {*each.formats})
    return next(filter(None, (each.refusal(layout, model_type) for each in owners)), None)
