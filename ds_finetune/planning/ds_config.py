"""The DeepSpeed configuration that carries out a plan."""

from typing import Any

from ds_finetune.models.shape import ModelShape
from ds_finetune.planning.plan import Plan


def deepspeed_config(plan: Plan, shape: ModelShape, max_grad_norm: float, overrides: dict[str, Any]) -> dict[str, Any]:
    """`overrides` holds the user's own values by dotted key."""
    config = {
        "train_micro_batch_size_per_gpu": plan.micro_batch_size,
        "gradient_accumulation_steps": plan.gradient_accumulation_steps,
        "gradient_clipping": max_grad_norm,
        # An overflowing update is tried again on the same rows, so waiting at the same scale gains nothing.
        "fp16": {"enabled": plan.precision == "fp16", "hysteresis": 1},
        "bf16": {"enabled": plan.precision == "bf16"},
        # torch's fused AdamW takes the place of DeepSpeed's, which would need a compiler.
        "zero_force_ds_cpu_optimizer": False,
        "zero_optimization": _zero_section(plan, shape),
    }
    for key, value in overrides.items():
        if _applies(key, plan):
            *parents, name = key.split(".")
            section: Any = config
            for parent in parents:
                section = section[parent]
            section[name] = value
    return config


def idle_override_warnings(plan: Plan, overrides: dict[str, Any]) -> list[str]:
    idle = [key for key in overrides if not _applies(key, plan)]
    return [f"These values in the --ds file have no effect on this plan: {', '.join(idle)}."] if idle else []


def _applies(key: str, plan: Plan) -> bool:
    conditions = {
        "fp16.": plan.precision == "fp16",
        "zero_optimization.": plan.zero_stage > 0,
        "zero_optimization.offload_optimizer.": plan.offload != "none",
        "zero_optimization.offload_param.": plan.offload == "all",
        "zero_optimization.stage3_": plan.zero_stage == 3,
        "zero_optimization.sub_group_size": plan.zero_stage == 3,
    }
    return all(holds for prefix, holds in conditions.items() if key.startswith(prefix))


def _zero_section(plan: Plan, shape: ModelShape) -> dict[str, Any]:
    """Sizes are in elements. DeepSpeed's defaults of 5e8 and 1e9 would cost several GiB."""
    largest_layer_matrix = shape.width * max(shape.mlp_width, 3 * shape.width)
    section: dict[str, Any] = {"stage": plan.zero_stage}
    if plan.zero_stage > 0:
        section["reduce_bucket_size"] = 2 * largest_layer_matrix
    if plan.offload != "none":
        section["offload_optimizer"] = {"device": "cpu", "pin_memory": plan.pin_memory}
    if plan.offload == "all":
        section["offload_param"] = {"device": "cpu", "pin_memory": plan.pin_memory}
    if plan.zero_stage == 3:
        section |= {
            # With offload, a whole sub-group visits the GPU in fp32 after each update.
            # It ends with the matrix that fills it, just under the power of two that pinning rounds it to.
            "sub_group_size": 2 ** (2 * shape.num_layer_parameters).bit_length() - largest_layer_matrix,
            "stage3_prefetch_bucket_size": largest_layer_matrix,
            "stage3_max_live_parameters": shape.num_embedding_parameters + shape.num_layer_parameters,
            # Any more would keep gathered layers in memory until the backward pass.
            "stage3_max_reuse_distance": 0,
            # Biases and norms stay whole: gathering them costs more time than they cost memory.
            "stage3_param_persistence_threshold": max(shape.mlp_width, 3 * shape.width),
        }
    return section
