"""A job as a function: from its spec to a stream of events that always ends in `Finished`."""

import gc
import platform
import traceback
from collections.abc import Generator

import torch

from workers.data.arrays import Arrays
from workers.hardware import device_name, is_out_of_memory, versions
from workers.soundness import UnsoundError, require_sound
from workers.spec.events import Event, Finished, Started, Status
from workers.spec.jobs import Job, Placement, TrainJob
from workers.timing.rounds import time_round
from workers.training import train


def run_job(job: Job, placement: Placement, arrays: Arrays | None) -> Generator[Event, None, None]:
    threads = torch.get_num_threads()
    torch.set_num_threads(placement.threads)
    try:
        provenance = {
            "placement": placement.model_dump(),
            "host": platform.node(),
            "platform": platform.platform(),
            "versions": versions(),
        }
        yield Started(placement.device, device_name(placement.device), dict(provenance))
        if isinstance(job, TrainJob):
            require_sound(job.model, placement.device)
            yield from train(job, placement, arrays)
        else:
            yield from time_round(job, placement)
    except UnsoundError as error:
        yield Finished("failed", error=f"the plug-in failed its check: {error}")
    except Exception as error:
        status: Status = "out_of_memory" if is_out_of_memory(error) else "failed"
        yield Finished(status, error=traceback.format_exc())
    finally:
        torch.set_num_threads(threads)
        if placement.device == "cuda":  # an idle worker must not hold the next job's memory
            gc.collect()
            torch.cuda.empty_cache()
