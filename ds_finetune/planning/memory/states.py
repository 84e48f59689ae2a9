"""What DeepSpeed holds under each ZeRO stage: weights, gradients, optimizer state and its own buffers."""

from collections.abc import Iterable
from dataclasses import dataclass, field

from ds_finetune.planning.memory.job import Job
from ds_finetune.planning.memory.layout import Slice, flat_slices, num_in_small_parameters, sub_groups
from ds_finetune.planning.memory.terms import FP32_BYTES, FP64_BYTES, Moment, Terms, added, largest, rounded_up

ADAM_BYTES = 2 * FP32_BYTES
ALL_REDUCE_ELEMENTS = 500_000_000  # what stage 0 flattens at a time


@dataclass(frozen=True, kw_only=True)
class States:
    """One rank's. All but the first three fields are on top of `device` and `host`."""

    startup: list[Moment]
    device: Terms
    host: Terms = field(default_factory=dict)
    forward: Terms = field(default_factory=dict)
    head: Terms = field(default_factory=dict)  # from the loss to the end of the backward pass
    backward: Terms = field(default_factory=dict)
    in_layer: Terms = field(default_factory=dict)  # in the backward pass, until it has left the layers
    gradient_bytes_per_layer: int = 0  # what the backward pass leaves behind it
    reducing_layer: Terms = field(default_factory=dict)
    reducing_last: Terms  # the embedding's gradient comes last
    update: Terms = field(default_factory=dict)
    host_update: Terms = field(default_factory=dict)
    whole_tensor: Terms  # while a parameter is loaded, saved or exported


def states_of(job: Job) -> list[States]:
    """For each rank that can be the fullest."""
    if job.plan.zero_stage == 0:
        return [_unsharded(job)]
    if job.plan.zero_stage == 3:
        return [_sharded_weights(job)]
    build = _flat_on_device if job.plan.offload == "none" else _flat_offloaded
    return [build(job, own) for own in flat_slices(job.layout, job.plan.num_ranks)]


def _unsharded(job: Job) -> States:
    layout, value_bytes = job.layout, job.value_bytes
    is_mixed = value_bytes < FP32_BYTES
    gradients = {"gradients": value_bytes * layout.num_trained}
    device = {
        "weights": value_bytes * job.layout.num_held,
        "master_weights": is_mixed * FP32_BYTES * layout.num_trained,
        "adam_moments": ADAM_BYTES * layout.num_trained,
    }
    scratch = {"fp32_gradients": FP32_BYTES * layout.num_trained} if is_mixed else _norm_copy(layout.largest)
    flat_copy = {"reduce_copy": value_bytes * min(layout.num_trained, ALL_REDUCE_ELEMENTS + layout.largest_in_layer)}
    return States(
        startup=[_building(job)],
        device=device,
        forward=gradients if job.accumulates else {},
        backward=gradients if job.accumulates else {},
        gradient_bytes_per_layer=0 if job.accumulates else value_bytes * layout.num_per_layer,
        reducing_last=added(gradients, flat_copy),
        update=added(gradients, scratch),
        whole_tensor=_whole_tensors(job),
    )


def _flat_on_device(job: Job, own: Slice) -> States:
    """Stages 1 and 2 without offload."""
    layout, value_bytes = job.layout, job.value_bytes
    device = {
        "weights": value_bytes * job.layout.num_held,
        "master_weights": FP32_BYTES * own.size,  # a copy even in fp32
        "adam_moments": ADAM_BYTES * own.size,
    }
    partition = {"gradients": value_bytes * own.touched}
    flat_bytes = value_bytes * own.by_group[0]
    fp32_bytes = FP32_BYTES * own.by_group[0] if value_bytes < FP32_BYTES else 0
    update = added(partition, largest([_norm_copy(own.largest_piece), {"fp32_gradients": flat_bytes + fp32_bytes}]))
    # The embedding is reduced outside the bucket, and copied if more than one rank owns it.
    embedding_copy = {"reduce_copy": value_bytes * layout.embedding * (layout.embedding > own.by_group[0])}
    startup = [_building(job), _flattening(job)]
    if job.plan.zero_stage == 1:
        return _with_whole_gradients(job, startup, device, {}, largest([embedding_copy, partition]), update)
    kept = partition if job.accumulates else {}  # the sum of the earlier micro-steps
    backward = added(kept, partition, _buckets(job))
    return States(
        startup=startup,
        device=device,
        forward=kept,
        backward=backward,
        reducing_layer=_bucket_copy(job),
        reducing_last=added(backward, _embedding_gradient(job), largest([embedding_copy, _bucket_copy(job)])),
        update=update,
        whole_tensor=_whole_tensors(job),
    )


def _flat_offloaded(job: Job, own: Slice) -> States:
    """Stages 1 and 2 with the optimizer on the host."""
    layout, value_bytes = job.layout, job.value_bytes
    device = {"weights": value_bytes * job.layout.num_held, "offload_scratch": value_bytes * layout.largest}
    accumulates = job.accumulates and job.plan.zero_stage == 2
    host = added(
        _pinnable(job, "master_weights", FP32_BYTES, own.by_group),
        _pinnable(job, "fp32_gradients", FP32_BYTES, own.by_group),
        _pinnable(job, "staged_weights", value_bytes, own.by_group),
        _pinnable(job, "gradients", value_bytes, own.by_group if accumulates else ()),
        _pinnable(job, "offload_scratch", value_bytes, [layout.largest]),
        {"adam_moments": ADAM_BYTES * own.size},
    )
    # The embedding's gradient is cloned, and then each owned piece is copied to fp64 for its norm.
    copies = largest([{"reduce_copy": value_bytes * layout.embedding}, _norm_copy(own.of_embedding)])
    startup = [_building(job), _flattening(job)]
    if job.plan.zero_stage == 1:
        return _with_whole_gradients(job, startup, device, host, copies, {})
    return States(
        startup=startup,
        device=device,
        host=host,
        backward=_buckets(job),
        reducing_layer=largest([_bucket_copy(job), _norm_copy(layout.largest_in_layer)]),
        reducing_last=added(_buckets(job), _embedding_gradient(job), copies),
        whole_tensor=_whole_tensors(job),
    )


def _with_whole_gradients(
    job: Job, startup: list[Moment], device: Terms, host: Terms, reducing: Terms, update: Terms
) -> States:
    """Stage 1 keeps every gradient until the update's last backward pass has ended."""
    whole = added({"gradients": job.value_bytes * job.layout.num_trained}, _buckets(job))
    return States(
        startup=startup,
        device=device,
        host=host,
        forward=whole if job.accumulates else {},
        backward=whole if job.accumulates else _buckets(job),
        gradient_bytes_per_layer=0 if job.accumulates else job.value_bytes * job.layout.num_per_layer,
        reducing_last=added(whole, reducing),
        update=update,
        whole_tensor=_whole_tensors(job),
    )


def _sharded_weights(job: Job) -> States:
    layout, value_bytes, num_ranks = job.layout, job.value_bytes, job.plan.num_ranks
    shares = sub_groups(layout, num_ranks, job.zero("sub_group_size"))
    share, largest_share = sum(shares), max(shares)
    is_mixed = value_bytes < FP32_BYTES
    weights = {"weights": value_bytes * rounded_up(job.layout.num_held, num_ranks)}
    device = {"reduce_bucket": value_bytes * job.zero("reduce_bucket_size")} | _gathered(job, _num_persistent(job))
    # In fp16 the whole gradient buffer is searched for infinities, through a copy and a mask.
    overflow_test = {"overflow_test": (value_bytes + 1) * share * (job.plan.precision == "fp16")}
    embedding_share = rounded_up(layout.embedding, num_ranks)
    # For the reduce-scatter, a gradient that does not divide among the ranks is copied and padded.
    interleaved = {"reduce_copy": value_bytes * layout.embedding * bool(layout.embedding % num_ranks)}
    if job.plan.offload == "none":
        host: Terms = {}
        device |= weights | {
            "master_weights": is_mixed * FP32_BYTES * share,
            "gradients": value_bytes * share,
            "adam_moments": ADAM_BYTES * share,
        }
        casting = {"fp32_gradients": (value_bytes + is_mixed * FP32_BYTES) * largest_share}
        update = largest([overflow_test, _norm_copy(rounded_up(layout.largest, num_ranks)), casting])
        host_update: Terms = {}
    else:
        host = added(
            _pinnable(job, "master_weights", FP32_BYTES, shares),
            _pinnable(job, "fp32_gradients", FP32_BYTES, shares),
            _pinnable(job, "gradients", value_bytes, [share]),
            {"adam_moments": ADAM_BYTES * share},
        )
        if job.plan.offload == "all":  # pinned whatever the configuration says
            host = added(host, weights, {"pinned_rounding": job.on_cuda * _rounding_bytes(job, weights["weights"])})
        else:
            device |= weights
        # A pinned master goes back to the GPU a whole sub-group at a time, and is cast there.
        update = {"copy_back": FP32_BYTES * largest_share * (job.pins and job.plan.offload == "optimizer")}
        host_update = overflow_test
        # Each reduced share is added to the host's sum on the GPU, where its norm is taken too.
        visiting = {"offload_transfer": job.on_cuda * value_bytes * embedding_share}
        interleaved = added(interleaved, visiting, _norm_copy(embedding_share))
    head = _gathered(job, job.shape.num_embedding_parameters)
    positions = _gathered(job, job.shape.num_positions * job.shape.width)  # prefetched with the embedding
    # A layer that is being recomputed holds all of its matrices.
    num_recomputed = job.shape.num_layer_parameters * (job.plan.checkpointed_layers > 0)
    return States(
        startup=[_sharding(job, weights)],
        device=device,
        host=host,
        forward=_gathered(job, _num_in_flight(job, 0)),
        head=head,
        backward=positions,
        in_layer=_gathered(job, _num_in_flight(job, num_recomputed)),
        reducing_layer=_bucket_copy(job),
        reducing_last=added(head, positions, _embedding_gradient(job), interleaved),
        update=update,
        host_update=host_update,
        whole_tensor=_whole_tensors(job),
    )


def _building(job: Job) -> Moment:
    """Below stage 3, each rank builds the whole model on the host."""
    return Moment("start-up", host={"weights": job.value_bytes * job.layout.num_held})


def _sharding(job: Job, shards: Terms) -> Moment:
    """Under stage 3, each layer is made whole and then sharded. The shards are joined into one buffer on the host."""
    whole = {"whole_tensors": job.value_bytes * job.shape.num_embedding_parameters}
    if job.plan.offload == "all":
        return Moment("start-up", whole, added(shards, shards))
    return Moment("start-up", added(shards, whole), shards)


def _flattening(job: Job) -> Moment:
    """Stages 1 and 2 copy the trained weights into one buffer."""
    weights = {"weights": job.value_bytes * job.layout.num_held}
    return Moment("start-up", weights | {"flattening_copy": job.value_bytes * job.layout.num_trained})


def _buckets(job: Job) -> Terms:
    num_buckets = 2 if job.zero("overlap_comm") else 1
    return {"reduce_bucket": num_buckets * job.value_bytes * job.zero("reduce_bucket_size")}


def _bucket_copy(job: Job) -> Terms:
    """With several ranks, a bucket is copied once more before it is sent."""
    num_elements = min(job.zero("reduce_bucket_size"), job.layout.num_trained) if job.plan.num_ranks > 1 else 0
    return {"reduce_copy": job.value_bytes * num_elements}


def _embedding_gradient(job: Job) -> Terms:
    return {"embedding_gradient": job.value_bytes * job.layout.embedding}


def _norm_copy(num_elements: int) -> Terms:
    """Each gradient's norm is taken of an fp64 copy."""
    return {"fp64_norm_copy": FP64_BYTES * num_elements}


def _whole_tensors(job: Job) -> Terms:
    """One that is being gathered or sent, beside one that is being written or cut into shards."""
    embedding = job.shape.num_embedding_parameters  # which is loaded even if it is frozen
    shard = rounded_up(embedding, job.plan.num_ranks) * (job.plan.zero_stage == 3)
    return {"whole_tensors": FP32_BYTES * max(2 * job.layout.largest, embedding + shard)}


def _pinnable(job: Job, name: str, element_bytes: int, buffer_sizes: Iterable[int]) -> Terms:
    sizes_bytes = [element_bytes * size for size in buffer_sizes]
    rounding_bytes = sum(_rounding_bytes(job, size_bytes) for size_bytes in sizes_bytes)
    return {name: sum(sizes_bytes), "pinned_rounding": job.pins * rounding_bytes}


def _rounding_bytes(job: Job, size_bytes: int) -> int:
    """torch rounds each pinned buffer up to a power of two, unless it is told a limit."""
    return (1 << (size_bytes - 1).bit_length()) - size_bytes if size_bytes <= job.pinned_rounding_limit_bytes else 0


def _gathered(job: Job, num_elements: int) -> Terms:
    """A single rank uses its shard as it is, unless that lies on the host."""
    if job.plan.num_ranks > 1:
        return {"gathered_weights": job.value_bytes * num_elements}
    return {"offload_transfer": job.value_bytes * num_elements * (job.on_cuda and job.plan.offload == "all")}


def _num_persistent(job: Job) -> int:
    return num_in_small_parameters(job.layout, job.zero("stage3_param_persistence_threshold"))


def _num_reused(job: Job) -> int:
    """A layer stays gathered if the backward pass returns to it within the reuse distance, counted out and back."""
    num_in_layers = job.shape.num_layers * job.shape.num_layer_parameters
    return min(num_in_layers, max(0, job.zero("stage3_max_reuse_distance") // 2 - job.shape.num_embedding_parameters))


def _num_in_flight(job: Job, num_held: int) -> int:
    """What stays gathered, the matrix in use, and the prefetch, which ends with the matrix that fills it."""
    prefetch = min(job.zero("stage3_prefetch_bucket_size"), job.zero("stage3_max_live_parameters"))
    matrix = job.shape.width * max(job.shape.mlp_width, 3 * job.shape.width)
    num_gathered = _num_reused(job) + prefetch + max(2 * matrix, num_held)
    return min(num_gathered, job.shape.num_layers * job.shape.num_layer_parameters)
