"""What the planner's time model expects of more GPUs. It is a simulation: no cluster has checked it.

python -m benchmarks.scaling
"""

from ds_finetune import RunConfig
from ds_finetune.errors import Faults
from ds_finetune.models.outline import Outline
from ds_finetune.planning.ds_file import DeepSpeedFile
from ds_finetune.planning.hardware import find_hardware
from ds_finetune.planning.request import Request
from ds_finetune.planning.search import find_plan

MODELS = {"774M": "gpt2-large", "1.5B": "gpt2-xl"}
CARD, GPUS_ON_A_NODE = "v100-16gb", 8
RANK_COUNTS = (1, 2, 4, 8, 16, 32, 64)
GLOBAL_BATCH_SIZES = (8, 64, 512)


def update_seconds(model: str, global_batch_size: int, num_ranks: int) -> float:
    num_gpus = min(num_ranks, GPUS_ON_A_NODE)
    config = RunConfig(
        gpu=CARD, gpus=num_gpus, nodes=num_ranks // num_gpus, host_memory="256GiB", global_batch_size=global_batch_size
    )
    hardware = find_hardware(config, Faults(), to_run=False)
    best = find_plan(Request.of(config, DeepSpeedFile(), hardware, Outline.find(model))).best
    assert best.fits
    return best.seconds


if __name__ == "__main__":
    print("| Model | Global batch |", " | ".join(f"{count} GPUs" for count in RANK_COUNTS[1:]), "|")
    print("|---" * (len(RANK_COUNTS) + 1) + "|")
    for size, model in MODELS.items():
        for batch in GLOBAL_BATCH_SIZES:
            one, *more = (update_seconds(model, batch, count) for count in RANK_COUNTS)
            print(f"| {size} | {batch} |", " | ".join(f"{one / seconds:.1f}" for seconds in more), "|")
