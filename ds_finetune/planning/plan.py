"""How the hardware carries out a request. No value here changes what is learned, beyond rounding."""

import math
from typing import Literal

from pydantic import BaseModel, ConfigDict

from ds_finetune.config import Offload, Precision, RunConfig
from ds_finetune.errors import Faults
from ds_finetune.models.shape import ModelShape
from ds_finetune.planning.ds_file import DeepSpeedFile
from ds_finetune.planning.hardware import Gpu, Hardware

# From GPT-2 medium up, memory is scarcer than time on the cards that this is made for.
LARGE_MODEL_PARAMETERS = 300_000_000
MICRO_BATCH_TOKENS = 1024


class Plan(BaseModel):
    model_config = ConfigDict(frozen=True)

    device: Literal["cuda", "cpu"]
    device_name: str
    num_ranks: int
    zero_stage: int
    offload: Offload
    precision: Precision
    micro_batch_size: int
    gradient_accumulation_steps: int
    checkpointed_layers: int


class LaunchedRanks(BaseModel):
    """The ranks that an outside launcher has already started."""

    on_this_node: int
    in_all: int


def count_ranks(config: RunConfig, hardware: Hardware, launched: LaunchedRanks | None, faults: Faults) -> int:
    wanted = launched.on_this_node if launched else config.gpus or len(hardware.gpus) or 1
    if launched and config.gpus not in (None, wanted):
        faults.add(f"--gpus is {config.gpus}, but the launcher started {wanted}.\nLeave --gpus out.")
    if 0 < len(hardware.gpus) < wanted:
        faults.add(
            f"{wanted} GPUs are asked for, but {len(hardware.gpus)} can be seen.\n"
            "Ask for fewer, or check CUDA_VISIBLE_DEVICES."
        )
    return launched.in_all if launched else wanted


def choose_plan(
    config: RunConfig,
    ds_file: DeepSpeedFile,
    shape: ModelShape,
    block_size: int,
    gpus: tuple[Gpu, ...],
    num_ranks: int,
) -> Plan:
    """Keeps what the user pinned, and takes cautious values for the rest. `config` has the file's values."""
    faults = Faults()
    is_large = shape.num_parameters >= LARGE_MODEL_PARAMETERS
    zero_stage, offload = _choose_sharding(config, ds_file, faults, prefer_offload=is_large and bool(gpus))
    precision = _choose_precision(config, ds_file, gpus, faults)
    micro_batch_size, num_accumulated = _divide_batch(config, ds_file, block_size, num_ranks, faults)
    layers = config.activation_checkpointing
    if layers is None:
        layers = "all" if is_large else "none"
    num_checkpointed = layers if isinstance(layers, int) else {"none": 0, "all": shape.num_layers}[layers]
    if num_checkpointed > shape.num_layers:
        faults.add(
            f"--activation-checkpointing {layers} is more than the model's {shape.num_layers} layers.\n"
            "Give a smaller number, or all."
        )
    faults.raise_if_any()
    return Plan(
        device="cuda" if gpus else "cpu",
        device_name=" and ".join(dict.fromkeys(gpu.name for gpu in gpus)) or "CPU",
        num_ranks=num_ranks,
        zero_stage=zero_stage,
        offload=offload,
        precision=precision,
        micro_batch_size=micro_batch_size,
        gradient_accumulation_steps=num_accumulated,
        checkpointed_layers=num_checkpointed,
    )


def plan_warnings(config: RunConfig, plan: Plan) -> list[str]:
    warnings = []
    rows_per_rank = math.ceil(config.global_batch_size / plan.num_ranks)
    if plan.micro_batch_size > rows_per_rank:
        warnings.append(
            f"A micro-batch of {plan.micro_batch_size} is never filled: a global batch of "
            f"{config.global_batch_size} gives a rank {rows_per_rank}. Raise --global-batch-size to use it."
        )
    if plan.num_ranks > config.global_batch_size:
        warnings.append(
            f"A global batch of {config.global_batch_size} leaves some of the {plan.num_ranks} ranks "
            "without rows. Raise --global-batch-size to use them."
        )
    if plan.device == "cpu" and plan.precision != "fp32":
        warnings.append(f"{plan.precision} is many times slower than fp32 on most CPUs.")
    return warnings


def _choose_sharding(
    config: RunConfig, ds_file: DeepSpeedFile, faults: Faults, *, prefer_offload: bool
) -> tuple[int, Offload]:
    offloads: list[Offload] = ["optimizer", "none", "all"] if prefer_offload else ["none", "optimizer", "all"]
    offloads = [config.offload] if config.offload else [o for o in offloads if o in ds_file.offloads]
    stages = [2, 3] if config.zero_stage is None else [config.zero_stage]
    lowest_stage = {"none": 0, "optimizer": 1, "all": 3}
    for offload in offloads:
        for stage in stages:
            if stage >= lowest_stage[offload]:
                return stage, offload
    faults.add(
        f"Offload {offloads[0]!r} does not work with ZeRO stage {stages[0]}.\n"
        f"Use stage {'3' if offloads[0] == 'all' else '1, 2 or 3'}, or offload less."
    )
    return stages[0], "none"


def _choose_precision(config: RunConfig, ds_file: DeepSpeedFile, gpus: tuple[Gpu, ...], faults: Faults) -> Precision:
    """By compute capability, since torch claims bf16 on older cards too and then emulates it."""
    usable: list[Precision] = ["fp32", "bf16", "fp16"]
    oldest = min(gpus, key=lambda gpu: gpu.compute_capability, default=None)
    if oldest:
        # On Pascal (6.x) fp16 is no faster than fp32, but it halves the memory.
        lowest_major: dict[Precision, int] = {"bf16": 8, "fp16": 6, "fp32": 0}
        usable = [name for name, major in lowest_major.items() if oldest.compute_capability[0] >= major]
    wanted = {config.precision} if config.precision else ds_file.precisions
    chosen = next((name for name in usable if name in wanted), None)
    if chosen is None and oldest:
        faults.add(
            f"The {oldest.name} (compute capability {'.'.join(map(str, oldest.compute_capability))}) "
            f"cannot train in {' or '.join(sorted(wanted))}.\nUse {usable[0]}, or leave the precision out."
        )
    return chosen or usable[0]


def _divide_batch(
    config: RunConfig, ds_file: DeepSpeedFile, block_size: int, num_ranks: int, faults: Faults
) -> tuple[int, int]:
    """Returns (micro-batch size, accumulation steps), which together have room for the global batch."""
    rows_per_rank = math.ceil(config.global_batch_size / num_ranks)
    micro_batch_size, pinned_steps = config.micro_batch_size, ds_file.accumulation_steps
    if micro_batch_size is None:
        num_steps = pinned_steps or math.ceil(rows_per_rank / max(1, MICRO_BATCH_TOKENS // block_size))
        micro_batch_size = math.ceil(rows_per_rank / num_steps)
    else:
        num_steps = math.ceil(rows_per_rank / micro_batch_size)
    if pinned_steps and (num_steps != pinned_steps or pinned_steps > rows_per_rank):
        faults.add(
            f"{config.ds}: gradient_accumulation_steps is {pinned_steps}, but a global batch of "
            f"{config.global_batch_size} in micro-batches of {micro_batch_size} on {num_ranks} rank(s) takes "
            f'{math.ceil(rows_per_rank / micro_batch_size)}.\nSet it to "auto", or change --global-batch-size.'
        )
    return micro_batch_size, num_steps
