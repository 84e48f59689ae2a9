"""Memory that is not a tensor of ours. docs/memory.md says which of these have been measured."""

from ds_finetune.config import RunConfig
from ds_finetune.planning.hardware import Hardware
from ds_finetune.planning.host import has_cuda_build_of_torch
from ds_finetune.planning.memory.terms import Terms, total
from ds_finetune.planning.plan import Plan
from ds_finetune.units import MIB

# Out-of-memory reports from 14.76 GiB cards show 0.9 to 1.5 GiB outside torch's allocator. These make 1.0 to 1.25.
CUDA_CONTEXT_BYTES = 768 * MIB
NCCL_ALONE_BYTES, NCCL_WITH_PEERS_BYTES = 256 * MIB, 512 * MIB
# torch gives cuBLAS one of 8.1 MiB in each of the forward and the backward thread, and cuBLASLt 1 MiB.
CUBLAS_WORKSPACE_BYTES = 18 * MIB
# For the gaps in the caching allocator's blocks, and for frees that a side stream delays.
GPU_MARGIN_SHARE = 0.08
HOST_MARGIN_SHARE = 0.03

# Resident size with the libraries imported and in use. CUDA's libraries and context add to a rank's.
RANK_BYTES = {"cpu": 480 * MIB, "cuda": 1800 * MIB}
TORCH_LAUNCHER_BYTES = {"cpu": 340 * MIB, "cuda": 700 * MIB}
DEEPSPEED_LAUNCHER_BYTES = {"cpu": 820 * MIB, "cuda": 1600 * MIB}
COMPILER_BYTES = 1024 * MIB
TRACKER_BYTES = {"tensorboard": 64 * MIB, "wandb": 112 * MIB}
IDLE_CUDA_LIBRARIES_BYTES = 320 * MIB  # a CUDA build loads them even where there is no GPU


def gpu_workspaces(plan: Plan) -> Terms:
    return {"cublas_workspace": CUBLAS_WORKSPACE_BYTES} if plan.device == "cuda" else {}


def outside_gpu_allocator(plan: Plan) -> Terms:
    if plan.device != "cuda":
        return {}
    return {
        "cuda_context": CUDA_CONTEXT_BYTES,
        "nccl": NCCL_WITH_PEERS_BYTES if plan.num_ranks > 1 else NCCL_ALONE_BYTES,
    }


def gpu_margin(plan: Plan, allocated: Terms) -> Terms:
    return {"safety_margin": int(GPU_MARGIN_SHARE * total(allocated))} if plan.device == "cuda" else {}


def host_programs(plan: Plan, hardware: Hardware, config: RunConfig) -> Terms:
    launcher_bytes = DEEPSPEED_LAUNCHER_BYTES if hardware.under_deepspeed_launcher else TORCH_LAUNCHER_BYTES
    terms = {
        "python_and_libraries": plan.ranks_per_node * RANK_BYTES[plan.device],
        "launcher": launcher_bytes[plan.device],
        "compiler": config.compile * plan.ranks_per_node * COMPILER_BYTES,
        "trackers": sum(TRACKER_BYTES[name] for name in set(config.track)),
    }
    if plan.device == "cpu" and has_cuda_build_of_torch():
        num_processes = plan.ranks_per_node + (2 if hardware.under_deepspeed_launcher else 1)
        terms["python_and_libraries"] += num_processes * IDLE_CUDA_LIBRARIES_BYTES
    return terms


def host_margin(terms: Terms) -> Terms:
    return {"safety_margin": int(HOST_MARGIN_SHARE * total(terms))}
