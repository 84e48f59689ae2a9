"""Walks through a run, and lists what is held at each point where memory can peak."""

from collections.abc import Iterator

from ds_finetune.planning.memory.activations import Passes, sampling_cache_bytes
from ds_finetune.planning.memory.job import Job
from ds_finetune.planning.memory.states import States, states_of
from ds_finetune.planning.memory.terms import Moment, Terms, added, largest


def moments_of(job: Job, passes: Passes) -> list[Moment]:
    return [moment for states in states_of(job) for moment in walk(job, states, passes)]


def walk(job: Job, states: States, passes: Passes) -> Iterator[Moment]:
    """Evaluation has no moment of its own: it is the forward pass with nothing saved."""

    def moment(name: str, *parts: Terms, host: Terms | None = None) -> Moment:
        return Moment(name, added(states.device, *parts), added(states.host, host or {}))

    num_frozen, lowest = job.tuning.frozen_layers, job.tuning.num_forward_only_layers

    def saved(num_layers: int) -> Terms:
        """By the first layers."""
        recomputed_up_to = max(lowest, min(num_layers, job.plan.checkpointed_layers))
        frozen_up_to = max(recomputed_up_to, min(num_layers, num_frozen))
        layers_bytes = (
            (recomputed_up_to - lowest) * passes.checkpoint_bytes
            + (frozen_up_to - recomputed_up_to) * passes.frozen_layer_bytes
            + max(0, num_layers - frozen_up_to) * passes.layer_bytes
        )
        return {"activations": layers_bytes + passes.other_bytes}

    def gradients_above(layer: int) -> Terms:
        return {"gradients": max(0, job.shape.num_layers - max(layer, num_frozen)) * states.gradient_bytes_per_layer}

    yield from states.startup
    num_layers = job.shape.num_layers
    yield moment("forward", states.forward, states.head, saved(num_layers), passes.loss)

    # The head's gradient waits through the whole backward pass for the embedding's, to be added to it.
    embedding_gradient = {"embedding_gradient": job.value_bytes * job.layout.embedding}
    backward = added(states.backward, states.head, embedding_gradient)
    scratch = largest([{"layer_scratch": passes.layer_scratch_bytes}, states.reducing_layer])
    # Memory is linear in the layer, but for a step where the recomputed layers begin.
    for layer in {num_layers, max(job.plan.checkpointed_layers, lowest + 1), lowest + 1}:
        own = {"activations": passes.layer_bytes if layer > num_frozen else passes.frozen_layer_bytes}
        yield moment("backward", backward, states.in_layer, saved(layer - 1), own, gradients_above(layer), scratch)
    in_layers = gradients_above(0)
    other_copies = [embedding_gradient] * (passes.num_embedding_gradients - 1)
    yield moment("backward", backward, in_layers, *other_copies, {"activations": passes.checkpoint_bytes})
    yield moment("backward", states.reducing_last)
    yield moment("update", states.update, host=states.host_update)
    yield moment("sampling", states.head, {"key_value_cache": sampling_cache_bytes(job)})
    yield moment("a save", states.whole_tensor)
