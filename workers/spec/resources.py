"""The resources that a suite requests for a training job. They are no part of its id."""

from typing import Annotated, Literal, Self

from pydantic import Field, model_validator

from workers.spec.base import Size, Spec

Seconds = Annotated[float, Field(gt=0, le=1e8)]


class Resources(Spec):
    device: Literal["auto", "cpu", "cuda"] = "auto"
    cpus: Size | None = None
    """The CPUs of each rank. A rank is one of the processes that share a job."""
    gpus: Annotated[float, Field(ge=0.01, le=65_536)] | None = None
    accelerator: Annotated[str, Field(pattern=r"^[\w.-]+$")] | None = None
    ranks: Size | None = None
    shard: bool | None = None
    recompute: bool | None = None
    """Where these are None, the estimate of the job's memory decides."""
    attempts: Annotated[Size, Field(le=100)] = 3
    timeout: Seconds = 3600
    checkpoint_every: Seconds = 300

    @model_validator(mode="after")
    def _agree(self) -> Self:
        if self.device == "cpu" and (self.gpus or self.accelerator):
            raise ValueError("device is cpu, but a GPU is asked for too; drop one")
        if self.gpus and self.gpus > 1 and not self.gpus.is_integer():
            raise ValueError(f"gpus is {self.gpus:g}; above 1, give a whole number")
        if self.gpus and self.ranks not in (None, max(1, self.gpus)):
            raise ValueError("each GPU is one rank; drop `ranks`")
        return self

    def overridden(self, *others: Self | None) -> Self:
        """Apply each of `others` in turn. A later `device: cpu` withdraws a request for GPUs."""
        keys: dict[str, object] = {}
        for each in filter(None, (self, *others)):
            if each.device == "cpu":
                keys |= {"gpus": None, "accelerator": None}
            if each.gpus or each.accelerator:
                keys["device"] = "cuda"
            keys |= each.model_dump(exclude_unset=True)
        return self.parse(keys)

    @property
    def world(self) -> int:
        """The number of processes that share the job."""
        return self.ranks or max(1, int(self.gpus or 1))

    @property
    def gpu_share(self) -> float:
        """The GPUs, or the share of one, that a rank takes if the job runs on GPUs."""
        return self.gpus / self.world if self.gpus else 1

    def on_one_device(self) -> Self:
        """Return the request for a job that has only one rank, whatever training would have."""
        return self.replace(ranks=None, gpus=self.gpus and min(1, self.gpus))

    def in_one_process(self) -> Self:
        """Return the request for a job whose one rank has all the GPUs, to spread a model."""
        return self.replace(ranks=1)

    def wants_gpu(self, available: bool) -> bool:
        asked = self.device == "cuda" or bool(self.gpus or self.accelerator)
        return asked or (self.device == "auto" and available)
