"""The keys that a `--ds` file may hold. DeepSpeed itself ignores most misspelt keys without a word."""

from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field, NonNegativeInt, PositiveInt

Switch = bool
Count = PositiveInt
Size = NonNegativeInt
Amount = Annotated[float, Field(ge=0, allow_inf_nan=False)]
_OFFLOAD_DEVICE = Literal["cpu", "none"]


def _lower_case(value: object) -> object:
    return value.lower() if isinstance(value, str) else value


# Keys that mean the same as one of our settings. They are checked as that setting is.
SETTINGS = {
    "train_batch_size": "global_batch_size",
    "train_micro_batch_size_per_gpu": "micro_batch_size",
    "gradient_clipping": "max_grad_norm",
    "zero_optimization.stage": "zero_stage",
    "optimizer.params.lr": "learning_rate",
    "optimizer.params.eps": "adam_epsilon",
    "optimizer.params.weight_decay": "weight_decay",
    "scheduler.params.warmup_max_lr": "learning_rate",
    "scheduler.params.warmup_num_steps": "warmup_steps",
    "scheduler.params.total_num_steps": "max_steps",
}
SCHEDULES = {"WarmupLR": "constant", "WarmupDecayLR": "linear", "WarmupCosineLR": "cosine"}

# Keys that need translating, or that are allowed only where they describe what we do anyway.
INTERPRETED: dict[str, Any] = {
    "gradient_accumulation_steps": Count,
    "fp16.enabled": Switch,
    "bf16.enabled": Switch,
    "zero_optimization.offload_optimizer.device": _OFFLOAD_DEVICE,
    "zero_optimization.offload_param.device": _OFFLOAD_DEVICE,
    "optimizer.type": Annotated[Literal["adamw", "adam"], BeforeValidator(_lower_case)],
    "optimizer.params.betas": tuple[float, float],
    "optimizer.params.adam_w_mode": Literal[True],
    "optimizer.params.torch_adam": Literal[True],
    "scheduler.type": Literal["WarmupLR", "WarmupDecayLR", "WarmupCosineLR"],
    "scheduler.params.warmup_type": Literal["linear"],
    "scheduler.params.warmup_min_lr": Literal[0],
    "scheduler.params.warmup_min_ratio": Literal[0],
    "scheduler.params.cos_min_ratio": Literal[0],
    "zero_force_ds_cpu_optimizer": Literal[False],
}

# Keys that go to DeepSpeed as they are, in place of our choices.
PASSED_ON: dict[str, Any] = {
    "steps_per_print": Count,
    "wall_clock_breakdown": Switch,
    "zero_allow_untested_optimizer": Switch,
    "communication_data_type": Literal["fp16", "bf16", "fp32"],
    "fp16.loss_scale": Amount,
    "fp16.initial_scale_power": Annotated[int, Field(ge=0, le=64)],
    "fp16.loss_scale_window": Count,
    "fp16.hysteresis": Count,
    "fp16.consecutive_hysteresis": Switch,
    "fp16.min_loss_scale": Count,
    **{
        f"zero_optimization.{key}": kind
        for key, kind in {
            "allgather_bucket_size": Count,
            "allgather_partitions": Switch,
            "contiguous_gradients": Switch,
            "offload_optimizer.pin_memory": Switch,
            "offload_param.pin_memory": Switch,
            "overlap_comm": Switch,
            "reduce_bucket_size": Count,
            "reduce_scatter": Switch,
            "round_robin_gradients": Switch,
            "stage3_gather_16bit_weights_on_model_save": Switch,
            "stage3_max_live_parameters": Size,
            "stage3_max_reuse_distance": Size,
            "stage3_param_persistence_threshold": Size,
            "stage3_prefetch_bucket_size": Size,
            "sub_group_size": Count,
        }.items()
    },
}

# Real DeepSpeed keys that would do harm or nothing here, with the way on.
REFUSED = {
    "activation_checkpointing": "It does nothing to a transformers model. Use --activation-checkpointing.",
    "torch_autocast": "It breaks gradient clipping in fp16. Use --precision.",
    "amp": "DeepSpeed has removed it. Use --precision.",
    "zero_optimization.cpu_offload": 'Write "offload_optimizer": {"device": "cpu"} instead.',
}
