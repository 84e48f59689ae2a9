"""How long an update takes. It ranks the plans; its GPU rates are assumptions that no card has yet checked."""

from ds_finetune.models.shape import ModelShape
from ds_finetune.models.tuning import Tuning
from ds_finetune.planning.cards import Card
from ds_finetune.planning.hardware import Hardware
from ds_finetune.planning.memory.job import Job
from ds_finetune.planning.memory.terms import FP32_BYTES, rounded_up

# The true time should lie between these multiples of the model's.
TIME_RANGE = (0.7, 2.0)

MATMUL_SHARE_OF_PEAK = 0.6
PASCAL_FP16_SHARE = 0.9  # it computes in fp32, and converts on the way
PCIE_BYTES_PER_SECOND = {3: 12e9, 4: 24e9, 5: 48e9}
UNPINNED_SHARE = 0.5
NVLINK_BYTES_PER_SECOND = 100e9
NETWORK_BYTES_PER_SECOND = 3e9  # 25 Gbit/s
LOOPBACK_BYTES_PER_SECOND = 1e9
CORE_FLOPS = 48e9  # fitted to benchmarks.side_by_side
CPU_16_BIT_SHARE = 0.03
CORE_BYTES_PER_SECOND, HOST_BYTES_PER_SECOND = 8e9, 40e9
# Python's time to issue a layer's kernels in one pass. ZeRO-3 adds hooks around each of its modules.
LAYER_PASS_SECONDS, ZERO3_LAYER_PASS_SECONDS = 0.0004, 0.002
# A pass reads and writes about this many values for each token and unit of width, outside the matrix products.
MOVED_VALUES_PER_WIDTH = 40
UPDATE_BYTES_PER_PARAMETER = 42  # Adam reads 16 and writes 12; clipping takes 8 and the cast 6


def model_flops(shape: ModelShape, tuning: Tuning, block_size: int, num_inputs: int, num_targets: int) -> float:
    """The products that learning from these tokens needs, as PaLM counts them: none for padding or recomputation."""
    layer_flops = num_inputs * _layer_flops_per_token(shape, block_size)
    head_flops = num_targets * 2 * shape.num_embedding_parameters
    return _count_layer_passes(shape, tuning) * layer_flops + (3 - tuning.frozen_embeddings) * head_flops


def update_seconds(job: Job, hardware: Hardware, global_batch_size: int) -> dict[str, float]:
    """By cause. Nothing is taken to overlap."""
    plan = job.plan
    # A rank with no row left for a round runs one row of filler.
    num_rows = max(rounded_up(global_batch_size, plan.num_ranks), plan.gradient_accumulation_steps)
    layer_pass = _layer_pass_seconds(job, hardware, num_rows)
    head_flops = 2 * job.shape.num_embedding_parameters * num_rows * job.block_size
    num_passes, lowest = _count_layer_passes(job.shape, job.tuning), job.tuning.num_forward_only_layers
    return {
        "compute": num_passes * layer_pass + (3 - job.tuning.frozen_embeddings) * head_flops / _flops(job, hardware),
        "recomputation": max(0, plan.checkpointed_layers - lowest) * layer_pass,
        "communication": _communication_seconds(job, hardware),
        "pcie": _offload_seconds(job, hardware.card) if hardware.card else 0.0,
        "update": _optimizer_seconds(job, hardware),
    }


def _count_layer_passes(shape: ModelShape, tuning: Tuning) -> int:
    """The backward pass is one product for the inputs' gradients, and one more for the weights' if they are trained."""
    num_trained = 0 if tuning.lora_rank else shape.num_layers - tuning.frozen_layers
    return 2 * shape.num_layers - tuning.num_forward_only_layers + num_trained


def _layer_flops_per_token(shape: ModelShape, block_size: int) -> int:
    return 2 * shape.num_layer_parameters + 4 * block_size * shape.width


def _layer_pass_seconds(job: Job, hardware: Hardware, num_rows: int) -> float:
    """One layer's forward pass over all of an update's micro-batches."""
    shape, num_tokens, num_rounds = job.shape, num_rows * job.block_size, job.plan.gradient_accumulation_steps
    flops = num_tokens * _layer_flops_per_token(shape, job.block_size)
    num_moved = num_tokens * MOVED_VALUES_PER_WIDTH * shape.width + num_rounds * shape.num_layer_parameters
    issuing = num_rounds * (ZERO3_LAYER_PASS_SECONDS if job.plan.zero_stage == 3 else LAYER_PASS_SECONDS)
    return flops / _flops(job, hardware) + job.value_bytes * num_moved / _device_bytes_per_second(hardware) + issuing


def _communication_seconds(job: Job, hardware: Hardware) -> float:
    plan, num_rounds = job.plan, job.plan.gradient_accumulation_steps
    num_reductions = num_rounds if plan.zero_stage >= 2 else 1
    # In whole models sent. An all-reduce is two; a gather or a reduce-scatter is one.
    num_sent: float = 2 * num_reductions + (plan.zero_stage > 0)
    if plan.zero_stage == 3:
        num_sent = num_rounds * (1 + _gathers_per_round(job))
    model_bytes = job.value_bytes * job.layout.num_trained
    sending = num_sent * model_bytes * (1 - 1 / plan.num_ranks) / _link_bytes_per_second(hardware)
    # Gradients are copied into a bucket and out again, even on one rank.
    return sending + 4 * num_reductions * model_bytes / _device_bytes_per_second(hardware)


def _offload_seconds(job: Job, card: Card) -> float:
    plan, num_rounds = job.plan, job.plan.gradient_accumulation_steps
    if plan.offload == "none":
        return 0.0
    bytes_per_parameter: float = FP32_BYTES + job.value_bytes  # the gradient out, and the new weight back
    if plan.zero_stage >= 2:
        bytes_per_parameter += 2 * job.value_bytes * (num_rounds - 1)  # the sum so far comes and goes
    if plan.zero_stage == 3:
        bytes_per_parameter += 2 * job.value_bytes
    if plan.offload == "all":
        bytes_per_parameter += job.value_bytes * num_rounds * _gathers_per_round(job)
    rate = PCIE_BYTES_PER_SECOND[card.pcie_generation] * (1 if job.pins else UNPINNED_SHARE)
    return bytes_per_parameter * job.layout.num_trained / plan.num_ranks / rate


def _optimizer_seconds(job: Job, hardware: Hardware) -> float:
    num_parameters = job.layout.num_trained / (job.plan.num_ranks if job.plan.zero_stage else 1)
    rate = _device_bytes_per_second(hardware) if job.plan.offload == "none" else _host_bytes_per_second(hardware)
    return UPDATE_BYTES_PER_PARAMETER * num_parameters / rate


def _gathers_per_round(job: Job) -> float:
    """In units of the trained parameters, though the frozen ones are gathered too."""
    return (2 + job.plan.checkpointed_layers / job.shape.num_layers) * job.layout.num_held / job.layout.num_trained


def _flops(job: Job, hardware: Hardware) -> float:
    card, is_fp32 = hardware.card, job.plan.precision == "fp32"
    if card is None:
        return CORE_FLOPS * hardware.num_cores / hardware.ranks_per_node * (1 if is_fp32 else CPU_16_BIT_SHARE)
    tflops_16_bit = card.tflops_16_bit * (PASCAL_FP16_SHARE if card.tflops_16_bit == card.tflops_fp32 else 1)
    return MATMUL_SHARE_OF_PEAK * 1e12 * (card.tflops_fp32 if is_fp32 else tflops_16_bit)


def _host_bytes_per_second(hardware: Hardware) -> float:
    """One rank's share."""
    return min(CORE_BYTES_PER_SECOND * hardware.num_cores, HOST_BYTES_PER_SECOND) / hardware.ranks_per_node


def _device_bytes_per_second(hardware: Hardware) -> float:
    return 1e9 * hardware.card.memory_gb_per_second if hardware.card else _host_bytes_per_second(hardware)


def _link_bytes_per_second(hardware: Hardware) -> float:
    if hardware.card is None:
        return LOOPBACK_BYTES_PER_SECOND
    if hardware.num_nodes > 1:
        return NETWORK_BYTES_PER_SECOND
    if hardware.card.has_nvlink:
        return NVLINK_BYTES_PER_SECOND
    return PCIE_BYTES_PER_SECOND[hardware.card.pcie_generation] / 2  # up to the host and down again
