"""The GPUs and cores that this process may use, found without importing torch."""

import os
from dataclasses import dataclass

import pynvml

from ds_finetune.errors import InputError


@dataclass(frozen=True)
class Gpu:
    name: str
    uuid: str
    compute_capability: tuple[int, int]


@dataclass(frozen=True)
class Hardware:
    gpus: tuple[Gpu, ...]
    num_cores: int


def detect_hardware() -> Hardware:
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    gpus = () if visible == "" else visible_gpus(_installed_gpus(), visible)
    return Hardware(gpus, len(os.sched_getaffinity(0)))


def visible_gpus(installed: list[Gpu], visible: str | None) -> tuple[Gpu, ...]:
    """Applies CUDA_VISIBLE_DEVICES as CUDA does: indices or UUID prefixes, up to the first unknown one."""
    if visible is None:
        return tuple(installed)
    gpus = []
    for entry in map(str.strip, visible.split(",")):
        if entry.startswith("MIG-"):
            return tuple(installed[:1])  # CUDA shows a process one slice of a card at most
        matches = [
            gpu for index, gpu in enumerate(installed) if entry == str(index) or gpu.uuid.startswith(entry or " ")
        ]
        if len(matches) != 1:
            break
        gpus += matches
    return tuple(gpus)


def _installed_gpus() -> list[Gpu]:
    try:
        pynvml.nvmlInit()
        try:
            handles = map(pynvml.nvmlDeviceGetHandleByIndex, range(pynvml.nvmlDeviceGetCount()))
            return [
                Gpu(
                    pynvml.nvmlDeviceGetName(handle),
                    pynvml.nvmlDeviceGetUUID(handle),
                    tuple(pynvml.nvmlDeviceGetCudaComputeCapability(handle)),
                )
                for handle in handles
            ]
        finally:
            pynvml.nvmlShutdown()
    except pynvml.NVMLError_LibraryNotFound:
        return []
    except pynvml.NVMLError as error:
        raise InputError(
            f"NVIDIA's driver is installed but does not answer: {error}.\n"
            "Check it with nvidia-smi; a reboot often helps. To train on the CPU, set CUDA_VISIBLE_DEVICES=''."
        ) from None
