"""The GPUs that this process may use, found without importing torch."""

import os
from dataclasses import dataclass, replace
from pathlib import Path

import pynvml

from ds_finetune.errors import InputError
from ds_finetune.planning.cards import Card, card_like

PCI_DEVICES = Path("/sys/bus/pci/devices")
NVIDIA_VENDOR, DISPLAY_CLASS = "0x10de", "0x03"


@dataclass(frozen=True)
class Gpu:
    name: str
    uuid: str
    compute_capability: tuple[int, int]
    total_bytes: int
    free_bytes: int

    @property
    def card(self) -> Card:
        like = card_like(self.name, self.compute_capability)
        return replace(like, name=self.name, compute_capability=self.compute_capability)


def detect_gpus() -> tuple[Gpu, ...]:
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    if visible in ("", "-1"):
        return ()
    try:
        pynvml.nvmlInit()
        try:
            return visible_gpus(_installed_gpus(), visible)
        finally:
            pynvml.nvmlShutdown()
    except pynvml.NVMLError as error:
        is_absent = error.value in (pynvml.NVML_ERROR_LIBRARY_NOT_FOUND, pynvml.NVML_ERROR_DRIVER_NOT_LOADED)
        if is_absent and not _has_nvidia_card():
            return ()
        raise InputError(
            f"This machine has an NVIDIA card or driver, but the driver does not answer: {error}.\n"
            "Check it with nvidia-smi; a reboot often helps, and a container needs `--gpus all`. "
            "To train on the CPU, set CUDA_VISIBLE_DEVICES=''."
        ) from None


def visible_gpus(installed: list[Gpu], visible: str | None) -> tuple[Gpu, ...]:
    """Applies CUDA_VISIBLE_DEVICES as CUDA does: indices or UUID prefixes, up to the first unknown one."""
    if visible is None:
        return tuple(installed)
    gpus = []
    for entry in map(str.strip, visible.split(",")):
        if entry.startswith("MIG-"):  # CUDA shows a process one slice of a card at most
            return (_slice_of(installed[0], entry),)
        matches = [
            gpu for index, gpu in enumerate(installed) if entry == str(index) or gpu.uuid.startswith(entry or " ")
        ]
        if len(matches) != 1:
            break
        gpus += matches
    return tuple(gpus)


def _installed_gpus() -> list[Gpu]:
    handles = map(pynvml.nvmlDeviceGetHandleByIndex, range(pynvml.nvmlDeviceGetCount()))
    return [
        Gpu(
            pynvml.nvmlDeviceGetName(handle),
            pynvml.nvmlDeviceGetUUID(handle),
            tuple(pynvml.nvmlDeviceGetCudaComputeCapability(handle)),
            *_memory_bytes(handle),
        )
        for handle in handles
    ]


def _slice_of(card: Gpu, uuid: str) -> Gpu:
    return Gpu(card.name, uuid, card.compute_capability, *_memory_bytes(pynvml.nvmlDeviceGetHandleByUUID(uuid)))


def _memory_bytes(handle: object) -> tuple[int, int]:
    """Returns (total, free)."""
    try:
        memory = pynvml.nvmlDeviceGetMemoryInfo(handle)
    except pynvml.NVMLError_NoPermission:  # a card that is cut into slices, which are asked by themselves
        return 0, 0
    return memory.total, memory.free


def _has_nvidia_card() -> bool:
    return any(
        vendor.read_text().strip() == NVIDIA_VENDOR and vendor.with_name("class").read_text().startswith(DISPLAY_CLASS)
        for vendor in PCI_DEVICES.glob("*/vendor")
    )
