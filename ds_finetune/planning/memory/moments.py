"""Walks through a run, and lists what is held at each point where memory can peak."""

from collections.abc import Iterator

from ds_finetune.planning.memory.activations import Passes
from ds_finetune.planning.memory.job import Job
from ds_finetune.planning.memory.states import States, states_of
from ds_finetune.planning.memory.terms import Moment, Terms, added, largest


def moments_of(job: Job, passes: Passes) -> list[Moment]:
    return [moment for states in states_of(job) for moment in walk(job, states, passes)]


def walk(job: Job, states: States, passes: Passes) -> Iterator[Moment]:
    """Evaluation has no moment of its own: it is the forward pass with nothing saved."""

    def moment(name: str, *parts: Terms, host: Terms | None = None) -> Moment:
        return Moment(name, added(states.device, *parts), added(states.host, host or {}))

    def saved(num_layers: int) -> Terms:
        num_recomputed = min(num_layers, job.plan.checkpointed_layers)
        layers_bytes = num_recomputed * passes.checkpoint_bytes + (num_layers - num_recomputed) * passes.layer_bytes
        return {"activations": layers_bytes + passes.other_bytes}

    yield from states.startup
    num_layers = job.shape.num_layers
    yield moment("forward", states.forward, states.head, saved(num_layers), passes.loss)

    # The head's gradient waits through the whole backward pass for the embedding's, to be added to it.
    embedding_gradient = {"embedding_gradient": job.value_bytes * job.layout.embedding}
    backward = added(states.backward, states.head, embedding_gradient)
    scratch = largest([{"layer_scratch": passes.layer_scratch_bytes}, states.reducing_layer])
    # Memory is linear in the layer, but for a step where the recomputed layers begin.
    for layer in {num_layers, max(job.plan.checkpointed_layers, 1), 1}:
        own = {"activations": passes.layer_bytes, "gradients": (num_layers - layer) * states.gradient_bytes_per_layer}
        yield moment("backward", backward, saved(layer - 1), own, scratch)
    in_layers = {"gradients": num_layers * states.gradient_bytes_per_layer}
    other_copies = [embedding_gradient] * (passes.num_embedding_gradients - 1)
    yield moment("backward", backward, in_layers, *other_copies, {"activations": passes.checkpoint_bytes})
    yield moment("backward", states.reducing_last)
    yield moment("update", states.update, host=states.host_update)
    yield moment("a save", states.whole_tensor)
