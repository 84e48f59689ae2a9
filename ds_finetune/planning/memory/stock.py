"""What transformers' own GPT-2, loss and Trainer hold."""

from ds_finetune.planning.memory.activations import (
    Passes,
    dropout_mask_bytes,
    norm_statistics_bytes,
    num_scores,
)
from ds_finetune.planning.memory.job import Job
from ds_finetune.planning.memory.states import States
from ds_finetune.planning.memory.terms import FP32_BYTES, Moment, added

HALF_BYTES = 2
# At the start of the backward pass: the log-probabilities, their gradient and the logits' gradient, all in fp32.
BYTES_PER_LOGIT = 3 * FP32_BYTES


def stock_passes(job: Job, *, is_eager: bool, autocasts: bool) -> Passes:
    """Under autocast the job is in fp32, and only what meets a matrix product is in 16 bits."""
    num_hidden, num_wide = job.num_tokens * job.shape.width, job.num_tokens * job.shape.mlp_width
    full, half = job.value_bytes, HALF_BYTES if autocasts else job.value_bytes
    # The norms' inputs; then their outputs, the queries, keys and values, and the attention's output.
    hidden_bytes = num_hidden * (2 * full + 6 * half)
    # gelu_new is written out in steps: it keeps x, tanh and 1 + tanh, then x / 2 and its result.
    wide_bytes = num_wide * (3 * full + 2 * half)
    # The probabilities; and with dropout a mask and what is left of them.
    score_bytes = full + ((1 + half) if job.has_dropout else half * autocasts)
    attention_bytes = num_scores(job) * score_bytes if is_eager else FP32_BYTES * job.num_tokens * job.shape.num_heads
    cast_weights_bytes = autocasts * HALF_BYTES * job.shape.num_layer_parameters
    small_bytes = 2 * dropout_mask_bytes(job) + norm_statistics_bytes(job)
    layer_bytes = hidden_bytes + wide_bytes + attention_bytes + cast_weights_bytes + small_bytes
    return Passes(
        layer_bytes=layer_bytes,
        frozen_layer_bytes=layer_bytes,
        checkpoint_bytes=full * num_hidden,
        other_bytes=dropout_mask_bytes(job),
        loss={
            "activations": (full + half) * num_hidden + autocasts * HALF_BYTES * job.shape.num_embedding_parameters,
            "logits": BYTES_PER_LOGIT * job.num_tokens * job.shape.vocab_size,
        },
        layer_scratch_bytes=full * (num_hidden + 2 * max(num_wide, num_scores(job) * is_eager)),
        num_embedding_gradients=3,
    )


def states_without_deepspeed(job: Job) -> States:
    """Fused AdamW keeps its moments in the weights' type. DistributedDataParallel keeps a copy of the gradients."""
    model_bytes = job.value_bytes * job.shape.num_parameters
    gradients = {"gradients": model_bytes}
    buckets = {"reduce_bucket": model_bytes * (job.plan.num_ranks > 1)}
    return States(
        startup=[Moment("start-up", host={"weights": model_bytes})],
        device=added({"weights": model_bytes, "adam_moments": 2 * model_bytes}, buckets),
        forward=gradients if job.accumulates else {},
        backward=gradients if job.accumulates else {},
        gradient_bytes_per_layer=0 if job.accumulates else job.value_bytes * job.layout.num_per_layer,
        reducing_last=gradients,
        whole_tensor={},
    )
