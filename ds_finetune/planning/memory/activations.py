"""What the forward and backward passes of our model and loss hold."""

from dataclasses import dataclass

from ds_finetune.models.tuning import LORA_TARGETS
from ds_finetune.planning.memory.job import Job
from ds_finetune.planning.memory.terms import FP32_BYTES, Terms, largest, rounded_up

CHUNK_POSITIONS = 256  # whose logits the loss holds at a time
VOCABULARY_MULTIPLE = 64  # to which the loss pads its logits
TILE_QUERIES = 64  # whose scores the CPU holds at a time, with dropout
NUM_TILE_BUFFERS = 3
SAMPLE_PROMPT_TOKENS, SAMPLE_NEW_TOKENS = 192, 64  # the most, during training


@dataclass(frozen=True, kw_only=True)
class Passes:
    layer_bytes: int  # what a layer saves for its backward pass
    frozen_layer_bytes: int
    checkpoint_bytes: int  # what it saves instead, if it is recomputed
    other_bytes: int  # saved outside the layers
    loss: Terms
    layer_scratch_bytes: int  # a layer's backward pass, at its fullest
    num_embedding_gradients: int  # the head's and the lookup's, and their sum if that is not made in place


def our_passes(job: Job) -> Passes:
    hidden_bytes = hidden_state_bytes(job)
    wide_bytes = job.value_bytes * job.num_tokens * job.shape.mlp_width
    # Two norms' inputs and outputs, the attention's output, and the GELU's input and output.
    layer_bytes = 5 * hidden_bytes + 2 * wide_bytes + _attention_bytes(job) + 2 * dropout_mask_bytes(job)
    # The residual's gradient, beside the GELU's or a tile's. By the time of the tiles, the MLP's share is freed.
    scores_bytes = _tile_bytes(job) - 2 * wide_bytes - 2 * hidden_bytes
    # With LoRA, the GELU gets a gradient from the matrix and one from its adapter, and they are summed.
    # ZeRO-3's own linear layer lets that happen in place.
    num_wide = 2 if job.tuning.lora_rank and job.plan.zero_stage != 3 else 1
    scratch_bytes = hidden_bytes + max(num_wide * wide_bytes, scores_bytes)
    layer_bytes += norm_statistics_bytes(job)
    return Passes(
        layer_bytes=layer_bytes + len(LORA_TARGETS) * job.value_bytes * job.num_tokens * job.tuning.lora_rank,
        # A frozen matrix does not save its input.
        frozen_layer_bytes=layer_bytes - (2 + _is_tiled(job)) * hidden_bytes - wide_bytes,
        checkpoint_bytes=hidden_bytes,
        # All layers share the mask that keeps packed documents apart.
        other_bytes=dropout_mask_bytes(job) + job.value_bytes * job.num_tokens * job.block_size,
        loss=_loss(job),
        layer_scratch_bytes=scratch_bytes + job.value_bytes * job.layout.largest_in_layer,
        num_embedding_gradients=2,
    )


def sampling_cache_bytes(job: Job) -> int:
    """The keys and values of one sample."""
    num_values = 2 * job.shape.num_layers * job.shape.width * (SAMPLE_PROMPT_TOKENS + SAMPLE_NEW_TOKENS)
    return job.draws_samples * job.value_bytes * num_values


def hidden_state_bytes(job: Job) -> int:
    return job.value_bytes * job.num_tokens * job.shape.width


def num_scores(job: Job) -> int:
    return job.num_tokens * job.shape.num_heads * job.block_size


def dropout_mask_bytes(job: Job) -> int:
    """A byte a value on CUDA. The CPU keeps the mask in the activations' own type."""
    return job.has_dropout * job.num_tokens * job.shape.width * (1 if job.on_cuda else job.value_bytes)


def norm_statistics_bytes(job: Job) -> int:
    """Each of a layer's two norms keeps a mean and a deviation for each token."""
    return 4 * FP32_BYTES * job.num_tokens


def _is_tiled(job: Job) -> bool:
    """The CPU's fused attention cannot drop out."""
    return job.has_dropout and not job.on_cuda


def _tile_bytes(job: Job) -> int:
    """The weights, the kept ones and their gradient, and the inputs' gradients."""
    num_weights = job.shape.num_heads * min(TILE_QUERIES, job.block_size) * job.block_size
    return _is_tiled(job) * FP32_BYTES * (NUM_TILE_BUFFERS * num_weights + 3 * job.num_tokens * job.shape.width)


def _attention_bytes(job: Job) -> int:
    """Queries, keys and values. The fused kernels also keep the sum of each query's weights."""
    return 3 * hidden_state_bytes(job) + (not _is_tiled(job)) * FP32_BYTES * job.num_tokens * job.shape.num_heads


def _loss(job: Job) -> Terms:
    is_mixed = job.value_bytes < FP32_BYTES
    padded_size = VOCABULARY_MULTIPLE * rounded_up(job.shape.vocab_size, VOCABULARY_MULTIPLE)
    num_logits = min(CHUNK_POSITIONS, job.num_tokens) * padded_size
    head = job.layout.embedding
    return {
        # The last norm's input, the states at the targets, and their gradient.
        "activations": 3 * hidden_state_bytes(job),
        "embedding_gradient": FP32_BYTES * head,
    } | largest(
        [
            # The logits, their fp32 copy and the log-probabilities.
            {"logits": (job.value_bytes + is_mixed * FP32_BYTES + FP32_BYTES) * num_logits},
            {"embedding_gradient_cast": is_mixed * job.value_bytes * head},
        ]
    )
