"""Sets up one model at one context and batch size, and times its steps."""

import torch
from torch import Tensor

from workers.cache.formats import FORMATS, Matrices
from workers.cache.formats.fitted import PARTS, Fitted
from workers.devices.hardware import TORCH_DTYPES, clock, free_memory_bytes
from workers.kernels.pages import move_to_huge_pages
from workers.model.cache import storage_bytes
from workers.model.costs import costs
from workers.model.decoder import Decoder
from workers.model.decoding import Decoding, prefill
from workers.spec.base import ELEMENT_BYTES, DeviceKind, Dtype
from workers.spec.model import ModelSpec
from workers.timing.memory import peak_allocated_bytes

WARM_UP_STEPS = 2
RANDOM_BLOCK = 2**18 + 7
IMPORTANCE_DECADES = 2  # It falls by 2.4 to 2.8 in the keys of real heads, and 1.4 in their values.


def fill_randomly(tensor: Tensor) -> None:
    """Fill a tensor with a repeated random block, because zeros can run faster than real data."""
    block = torch.randn(min(RANDOM_BLOCK, tensor.numel()), device=tensor.device).to(tensor.dtype)
    flat, whole = tensor.view(-1), tensor.numel() // len(block) * len(block)
    flat[:whole].view(-1, len(block)).copy_(block)
    flat[whole:] = block[: len(flat) - whole]


def needed_bytes(spec: ModelSpec, context: int, batch: int, dtype: Dtype) -> int:
    """Return the bytes of the cache and the weights, which are first made in float32."""
    cache_bytes = batch * spec.cache_layout().stored_bytes(context, ELEMENT_BYTES[dtype])
    return 4 * costs(spec).parameters_at(context) + cache_bytes


def _typical_matrices(spec: ModelSpec) -> Matrices:
    """A fitted row's speed depends on how its bits are shared out, and so on the importance."""
    matrices: dict[str, Tensor] = {}
    for layer, slots in enumerate(spec.cache_layout().layers):
        for slot in slots:
            if isinstance(FORMATS.get(slot.format or ""), Fitted):
                ones = torch.ones(slot.heads, slot.width)
                importance = ones * torch.logspace(0, -IMPORTANCE_DECADES, slot.width)
                parts = zip(PARTS, (0 * ones, ones.diag_embed(), importance), strict=True)
                matrices |= {f"{layer}.{slot.name}.{part}": value for part, value in parts}
    return matrices


class DecodeBenchmark:
    """A model with random weights, and a cache and a position table as long as the context."""

    def __init__(
        self, spec: ModelSpec, context: int, batch: int, device: DeviceKind, dtype: Dtype
    ) -> None:
        needed = needed_bytes(spec, context, batch, dtype)
        if device == "cpu" and needed > (free := free_memory_bytes()):
            raise MemoryError(f"weights and cache need {needed:,} bytes, but {free:,} are free")
        with torch.device(device):
            self.model = Decoder(spec, positions=context).to(TORCH_DTYPES[dtype]).eval()
        self.model.matrices = _typical_matrices(spec)
        self.device, self.cache = device, self.model.new_cache(batch, context)
        self._eviction_seconds = 0.0
        if device == "cpu":  # The bandwidth is measured there too.
            move_to_huge_pages(self.model.parameters())
            for held in self.cache.tiers.values():
                move_to_huge_pages(held.tensors.values())

    @property
    def weight_bytes(self) -> int:
        """Fitted formats' matrices count as weights, since all sequences share them."""
        return storage_bytes(self.model.parameters()) + self.cache.layout.shared_bytes()

    @property
    def read_bytes(self) -> int:
        """The bytes that a step must read: the cache, and all weights that it does not look up."""
        model, cache = self.model, self.cache
        unread = storage_bytes(model.position_table.parameters()) if model.position_table else 0
        unread += 0 if model.spec.shape.tied else model.embedding.weight.nbytes
        element_bytes = model.embedding.weight.element_size()
        from_cache = model.spec.cache_layout().read_bytes(cache.capacity, element_bytes)
        return self.weight_bytes - unread + cache.batch * from_cache

    def start_decoding(self, plain: bool = False) -> None:
        """Record the decode step for replay, and run it once."""
        self.cache.length = 0
        self.decoding = Decoding(self.model, self.cache, plain)
        self.time_step()

    def decoding_bytes(self, plain: bool = False) -> int:
        """Return the peak that decoding allocates, without what its libraries keep for any model.

        A first start, which is not counted, loads those libraries.
        """
        self.start_decoding(plain)
        del self.decoding

        def decode() -> None:
            self.start_decoding(plain)
            self._time_eviction()

        peak = peak_allocated_bytes(decode, self.device)
        return peak - self.decoding.workspace_bytes

    def prepare_decoding(self, plain: bool = False) -> None:
        self.start_decoding(plain)
        for number, rules in enumerate(self.model.slot_rules):
            held = self.cache.tiers.get(number)
            for name, tensor in (
                self.cache.layers[number] | (held.tensors if held else {})
            ).items():
                if not tensor.numel():
                    continue
                if name == "kept.positions":
                    tensor[:] = torch.arange(tensor.shape[2], device=self.device)[:, None]
                elif name.startswith("kept."):  # A rule may count on its sums being positive.
                    tensor.uniform_()
                elif form := rules.forms.get(name):  # random bytes would be no valid scales
                    shape = 1, *tensor.shape[1:3], rules.special[name].width
                    tensor[:] = form.pack(torch.randn(shape, device=self.device))
                else:
                    fill_randomly(tensor)
        self._eviction_seconds = 0.0
        evicting = min(self._time_eviction() for _ in range(WARM_UP_STEPS))
        usual = min(self.time_step() for _ in range(WARM_UP_STEPS))
        self._eviction_seconds = max(0.0, evicting - usual) / self._every

    def _time_eviction(self) -> float:
        """Return the seconds of the last step that evicts, or 0 if no step differs in that."""
        last = self.cache.capacity // self._every * self._every
        return self._time_token(last) if last and self._every > 1 else 0.0

    @property
    def _every(self) -> int:
        """The steps from one eviction to the next, or 1 if all steps are alike."""
        budgets = (held.budget for held in self.cache.tiers.values())
        return next((e.every for e in budgets if e and self.cache.capacity > e.survivors), 1)

    def time_step(self) -> float:
        """Return the seconds of one step, with its share of the evictions.

        It is always the last token's that evicts nothing, so all steps are equal.
        """
        last = self.cache.capacity
        evicts = self._every > 1 and last % self._every == 0
        return self._time_token(last - evicts) + self._eviction_seconds

    def _time_token(self, number: int) -> float:
        self.cache.length = number - 1
        start = clock(self.device)
        self.decoding.step()
        return clock(self.device) - start

    def time_prefill(self) -> float:
        """Return the seconds to the first token, after a prompt as long as the context."""
        shape = (self.cache.batch, self.cache.capacity)
        prompts = torch.randint(self.model.spec.shape.vocab, shape, device=self.device)
        self.cache.clear()
        start = clock(self.device)
        prefill(self.model, self.cache, prompts).argmax(-1)
        return clock(self.device) - start
