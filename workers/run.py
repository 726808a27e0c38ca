"""Runs one job. It takes the job's spec, and yields events that always end in `Finished`."""

import gc
import os
import platform
import traceback
from collections.abc import Generator
from contextlib import ExitStack
from dataclasses import replace

import torch

from workers.data.inputs import Inputs
from workers.devices.device_lock import lock_device
from workers.devices.hardware import device_name, is_out_of_memory, versions
from workers.errors import InputError
from workers.kernels.softmax import without_cudnn_attention
from workers.model.checks import CheckError, require_passed_checks
from workers.scoring.reference import released_reference
from workers.scoring.result import score
from workers.spec.events import Event, Finished, Started, Status
from workers.spec.jobs import Job, Placement, TimingJob, TrainJob
from workers.storage import Storage, StorageError
from workers.timing.rounds import time_round
from workers.training.ranks import is_lost_peer
from workers.weights.getting import WeightGetter


def run_job(
    job: Job, placement: Placement, inputs: Inputs, storage: Storage | None = None
) -> Generator[Event, None, None]:
    """Run a job in this process, and report any error as its last event.

    A rank that has lost contact with another raises instead, so that the job is tried again.
    """
    threads, held = torch.get_num_threads(), ExitStack()
    torch.set_num_threads(placement.threads)
    try:
        provenance = {
            "placement": placement.model_dump(),
            "host": platform.node(),
            "pid": os.getpid(),
            "platform": platform.platform(),
            "versions": versions(),
        }
        yield Started(placement.device, device_name(placement.device), dict(provenance))
        alone = isinstance(job, TimingJob)
        yield from lock_device(held, placement.device, alone, in_turn=placement.ranks == 1)
        if placement.device == "cuda":
            held.enter_context(without_cudnn_attention())
        if isinstance(job, TimingJob):
            yield from time_round(job, placement)
            return
        require_passed_checks(job.model, placement.device)
        # This comes first, so that its model is gone before the run's own is loaded.
        reference = yield from released_reference(job, placement, inputs)
        if final := (yield from WeightGetter(job, placement, inputs, storage).get()):
            arrays = inputs.training if isinstance(job, TrainJob) else inputs.test
            yield from score(job, replace(final, reference=reference), arrays, placement)
    except InputError as error:
        yield Finished("failed", error=str(error))
    except CheckError as error:
        yield Finished("failed", error=f"the plug-in failed its check: {error}")
    except StorageError as error:
        yield Finished("cancelled", error=f"its storage failed: {error}")
    except Exception as error:
        status: Status = "out_of_memory" if is_out_of_memory(error) else "failed"
        if status == "failed" and placement.ranks > 1 and is_lost_peer(error):
            raise
        yield Finished(status, error=traceback.format_exc())
    finally:
        held.close()
        torch.set_num_threads(threads)
        if placement.device == "cuda":  # an idle worker must not hold the next job's memory
            gc.collect()
            torch.cuda.empty_cache()
