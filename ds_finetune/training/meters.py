"""How hard the machine works in an update, and how much it holds."""

import re
import statistics
import threading
import time
import weakref
from collections.abc import Callable
from functools import cache, partial

import pynvml
import torch

from ds_finetune.data.batches import Batch
from ds_finetune.planning.cards import known_card
from ds_finetune.planning.timing import model_flops
from ds_finetune.runs.record import RunRecord
from ds_finetune.training.engine import Update
from ds_finetune.training.peaks import fullest_node_bytes, launchers_bytes, own_peak_bytes
from ds_finetune.training.ranks import Ranks
from ds_finetune.weights.tensor_files import DTYPES

MATRIX_SIZES = {"cpu": 512, "cuda": 2048}
SLOWER_VARIANTS = re.compile(r"MIG|Laptop|H100 (PCIe|NVL)")
GPU_SAMPLE_SECONDS = 0.2


class Sampled:
    """NVML tells only of the last moment, which after an offloaded update is the one in which the GPU rests."""

    def __init__(self, read: Callable[[], float], interval_seconds: float) -> None:
        self._read = read
        self._values: list[float] = []
        threading.Thread(target=self._sample, args=(weakref.ref(self), interval_seconds), daemon=True).start()

    def mean(self) -> float:
        """Since the last call."""
        values, self._values = self._values, []
        return statistics.fmean(values or [self._read()])

    @staticmethod
    def _sample(reference: "weakref.ref[Sampled]", interval_seconds: float) -> None:
        while owner := reference():
            owner._values.append(owner._read())
            del owner  # so that the thread ends with it
            time.sleep(interval_seconds)


class Meters:
    def __init__(self, record: RunRecord, ranks: Ranks) -> None:
        self._record = record
        self._ranks = ranks
        on_cuda = ranks.device.type == "cuda"
        self._gpu_busy = Sampled(partial(_gpu_busy_share, ranks.device), GPU_SAMPLE_SECONDS) if on_cuda else None
        self._launchers_bytes = launchers_bytes()
        self._peak_flops_per_second = _peak_flops_per_second(ranks.device, record.plan.precision)

    def read(self, batch: Batch, update: Update) -> dict[str, float | None]:
        """A collective. The fields that go into metrics.jsonl beside the update's own."""
        on_cuda, model = self._ranks.device.type == "cuda", self._record.model
        own = [
            self._peak_flops_per_second,
            self._gpu_busy.mean() if self._gpu_busy else 0,
            torch.cuda.max_memory_allocated() if on_cuda else 0,
            own_peak_bytes() + self._launchers_bytes,
            self._ranks.node,
        ]
        peaks, busy_shares, gpu_bytes, host_bytes, nodes = zip(*self._ranks.gather(own), strict=True)
        flops = model_flops(model.shape, model.tuning, batch.rows.block_size, batch.num_inputs, batch.num_targets)
        return {
            "time": round(time.time(), 3),
            "tokens_per_second": update.tokens / update.seconds,
            "mfu": flops / update.seconds / sum(peaks),
            "gpu_utilization": sum(busy_shares) / len(busy_shares) if on_cuda else None,
            "gpu_memory_bytes": int(max(gpu_bytes)) if on_cuda else None,
            "host_memory_bytes": fullest_node_bytes(host_bytes, nodes),
        }


@cache
def measure_flops_per_second(device: torch.device, dtype: torch.dtype, size: int, total_seconds: float = 0.5) -> float:
    """Of the fastest product of square matrices in that time. The first ones find threads asleep and pages unmapped."""
    matrix, product = torch.full((2, size, size), 1 / size, dtype=dtype, device=device)
    seconds: list[float] = []
    while len(seconds) < 3 or sum(seconds) < total_seconds:
        started = time.perf_counter()
        torch.mm(matrix, matrix, out=product)[0, 0].item()  # reading a value waits for the GPU
        seconds.append(time.perf_counter() - started)
    return 2 * size**3 / min(seconds)


def _peak_flops_per_second(device: torch.device, precision: str) -> float:
    """The datasheet's, where we have it. A CPU is measured in fp32, the best that most can do."""
    if device.type == "cpu":
        return measure_flops_per_second(device, torch.float32, MATRIX_SIZES["cpu"])
    name = torch.cuda.get_device_name(device)
    if not SLOWER_VARIANTS.search(name) and (card := known_card(name, torch.cuda.get_device_capability(device))):
        return 1e12 * (card.tflops_fp32 if precision == "fp32" else card.tflops_16_bit)
    return measure_flops_per_second(device, DTYPES[precision], MATRIX_SIZES["cuda"])


def _gpu_busy_share(device: torch.device) -> float:
    try:
        return torch.cuda.utilization(device) / 100
    except (pynvml.NVMLError, RuntimeError):  # as on a slice of a card
        return float("nan")
