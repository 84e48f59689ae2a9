"""Whether this machine and its installation can train."""

import json
import os
import shutil
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ds_finetune.errors import InputError
from ds_finetune.planning.gpus import Gpu, detect_gpus
from ds_finetune.planning.host import free_disk_bytes, free_host_memory, usable_cores
from ds_finetune.planning.request import usable_precisions
from ds_finetune.runs.record import installed_versions
from ds_finetune.units import GIB, counted, format_gib

# What the demonstration needs.
LEAST_HOST_BYTES, LEAST_DISK_BYTES = 4 * GIB, 3 * GIB
PROBE_TIMEOUT_SECONDS = 300
REINSTALL = "pip install --force-reinstall 'torch>=2.11,<2.15'"
OLD_CARD_INDEX = "--index-url https://download.pytorch.org/whl/cu126"

# In a process of its own, because a broken installation can crash on import.
_PROBE = """
import json, sys, torch, transformers, deepspeed
errors = []
for index in range(int(sys.argv[1])):
    try:
        torch.ones(8, 8, device=f"cuda:{index}").mm(torch.ones(8, 8, device=f"cuda:{index}")).sum().item()
        errors.append(None)
    except Exception as error:
        errors.append(str(error).splitlines()[0])
print(json.dumps({"cuda": torch.version.cuda, "errors": errors}))
"""


@dataclass(frozen=True)
class Check:
    name: str
    found: str
    problem: str | None = None


def diagnose() -> list[Check]:
    gpus: tuple[Gpu, ...] = ()
    try:
        gpus = detect_gpus()
        driver = Check("Driver", f"answers, with {counted(len(gpus), 'GPU')}" if gpus else "no GPU; runs use the CPU")
    except InputError as error:
        driver = Check("Driver", "does not answer", error.messages[0])
    libraries, probed = _check_libraries(len(gpus))
    cards = [check_card(index, gpu, probed) for index, gpu in enumerate(gpus)]
    compiler = Check("Compiler", f"{shutil.which('c++') or 'none'}; training needs none")
    return [driver, *cards, libraries, compiler, _check_memory(), _check_disk()]


def check_card(index: int, gpu: Gpu, probed: dict[str, Any] | None) -> Check:
    found = (
        f"{gpu.name}, compute capability {'.'.join(map(str, gpu.compute_capability))}\n"
        f"{format_gib(gpu.free_bytes)} of {format_gib(gpu.total_bytes)} free; "
        f"trains in {usable_precisions(gpu.card)[0]}"
    )
    if not probed or not (error := probed["errors"][index]):
        return Check(f"GPU {index}", found)
    cause = (
        f"torch's CUDA {probed['cuda']} build cannot run on it: {error}" if probed["cuda"] else "torch is a CPU build"
    )
    needs_old_build = gpu.compute_capability < (7, 5) or "driver" in error
    return Check(f"GPU {index}", found, f"{cause}.\nRun: {REINSTALL} {OLD_CARD_INDEX * needs_old_build}".rstrip())


def _check_libraries(num_gpus: int) -> tuple[Check, dict[str, Any] | None]:
    found = ", ".join(f"{name} {version}" for name, version in installed_versions().items())
    command = [sys.executable, "-P", "-c", _PROBE, str(num_gpus)]
    environment = {"CUDA_DEVICE_ORDER": "PCI_BUS_ID", **os.environ}
    try:
        probe = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=PROBE_TIMEOUT_SECONDS)
    except subprocess.TimeoutExpired:
        return Check("Libraries", found, "Importing them hangs.\nCheck the driver with nvidia-smi, and the disk."), None
    if probe.returncode:
        last_line = (probe.stderr.strip() or f"exit code {probe.returncode}").splitlines()[-1]
        return Check("Libraries", found, f"Importing them fails: {last_line}\nInstall into a fresh environment."), None
    return Check("Libraries", found), json.loads(probe.stdout.splitlines()[-1])


def _check_memory() -> Check:
    free_bytes, source = free_host_memory(0)
    problem = f"Even distilgpt2 needs about {format_gib(LEAST_HOST_BYTES)}.\nClose other programs, or ask for more."
    found = f"{format_gib(free_bytes)} {source}, {counted(usable_cores(), 'core')}"
    return Check("RAM", found, problem if free_bytes < LEAST_HOST_BYTES else None)


def _check_disk() -> Check:
    free_bytes = free_disk_bytes(Path())
    problem = f"Even distilgpt2 needs about {format_gib(LEAST_DISK_BYTES)}.\nFree some, or use --output-dir."
    return Check("Disk", f"{format_gib(free_bytes)} free here", problem if free_bytes < LEAST_DISK_BYTES else None)
