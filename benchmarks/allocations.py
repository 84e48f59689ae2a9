"""Records every allocation that the real engine makes, as one rank of a fake process group on the CPU.

The profiler reports them from the allocator, so a kernel's own scratch counts and nothing is inferred. Values do not
matter here, so the kernels that take long are replaced by ones that only allocate their results.
"""

import os
import warnings
from collections import Counter
from collections.abc import Callable, Container, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from unittest import mock

import torch
import torch.distributed as dist
from torch._C._profiler import _EventType
from torch.nn import functional
from torch.testing._internal.distributed.fake_pg import FakeStore

from ds_finetune.runs.measurement import Trial
from ds_finetune.training.host import return_freed_memory
from ds_finetune.training.ranks import Ranks
from ds_finetune.weights import attention

PHASE_MARK = "phase: "


@dataclass
class Peak:
    size_bytes: int
    phase: str
    made_by: Counter[str]  # the bytes that are live at the peak, by the operation that allocated them


@dataclass
class Trace:
    total: Peak  # of all tensors, which is what a run on the CPU needs
    device: Peak  # without the buffers that offload keeps on the host, and without the start-up


def trace(trial: Trial, rank: int) -> Trace:
    """With a plan for CUDA, dropout and attention keep for the backward pass what they would keep there."""
    os.environ["DS_ACCELERATOR"] = "cpu"
    from deepspeed.accelerator import get_accelerator

    from ds_finetune.training import engine
    from ds_finetune.training.trial import run_trial

    host_addresses: set[int] = set()
    close = engine.Engine.close

    def pin_memory(tensor: torch.Tensor, *_, **__) -> torch.Tensor:
        # With pinning on, DeepSpeed hands over each buffer that it keeps on the host.
        pinned.append(torch.multiprocessing.reductions.StorageWeakRef(tensor.untyped_storage()))
        return tensor

    def note_host_buffers(self: engine.Engine) -> None:
        storages = (torch.UntypedStorage._new_with_weak_ptr(reference.cdata) for reference in pinned)
        host_addresses.update(storage.data_ptr() for storage in storages if storage is not None)
        if trial.plan.offload != "none":
            for state in self._deepspeed.optimizer.optimizer.state.values():
                host_addresses.update(value.data_ptr() for value in state.values())
        _mark_end()
        close(self)

    pinned: list = []
    with ExitStack() as stack:
        stack.enter_context(fake_group(rank, trial.plan.num_ranks))
        stack.enter_context(_without_arithmetic())
        stack.enter_context(mock.patch.object(get_accelerator(), "pin_memory", pin_memory))
        stack.enter_context(mock.patch.object(engine.Engine, "close", note_host_buffers))
        stack.enter_context(mock.patch.object(functional, "linear", functional.linear))  # ZeRO-3 replaces it for good
        if trial.plan.device == "cuda":
            stack.enter_context(_saving_as_on_cuda())
        with torch.autograd.profiler.profile(profile_memory=True) as profile:
            ranks = Ranks(rank, trial.plan.num_ranks, torch.device("cpu"))
            updates = run_trial(trial, ranks, lambda name: torch.profiler.record_function(PHASE_MARK + name))
    assert not any(update.skipped or update.retries for update in updates), "a skipped update allocates less"
    return_freed_memory()
    return _summarise(profile, host_addresses)


def peak_as_on_cuda(work: Callable[[], None], left_out_sizes: Container[int] = ()) -> Peak:
    """For code that needs no engine."""
    with _without_arithmetic(), _saving_as_on_cuda(), torch.autograd.profiler.profile(profile_memory=True) as profile:
        work()
        _mark_end()
    return _summarise(profile, set(), left_out_sizes).total


def _mark_end() -> None:
    with torch.profiler.record_function(PHASE_MARK + "end"):
        pass


def _events(nodes: list, phase: str, operation: str) -> Iterator[tuple[int, str, str, int, int]]:
    """Gives (time, phase, operation, address, size). A negative size is a release."""
    for node in nodes:
        if node.tag == _EventType.Allocation:
            yield node.start_time_ns, phase, operation, node.extra_fields.ptr, node.extra_fields.alloc_size
        elif node.name.startswith(PHASE_MARK):
            yield node.start_time_ns, node.name.removeprefix(PHASE_MARK), "", 0, 0
            yield from _events(node.children, node.name.removeprefix(PHASE_MARK), "")
        else:
            name = node.name.removeprefix("autograd::engine::evaluate_function: ").removeprefix("aten::")
            is_named = operation.count("/") == 2 or name in operation
            yield from _events(node.children, phase, operation if is_named else f"{operation}/{name}")


def _summarise(
    profile: torch.autograd.profiler.profile, host_addresses: set[int], left_out_sizes: Container[int] = ()
) -> Trace:
    events = sorted(_events(profile.kineto_results.experimental_event_tree(), "", ""))
    events = events[: next(index for index, event in enumerate(events) if event[1] == "end")]
    last_use = {address: index for index, (*_, address, size) in enumerate(events) if size > 0}
    on_host = {last_use[address] for address in host_addresses if address in last_use}

    def peak(left_out: set[int], ignored_phase: str | None) -> Peak:
        live: dict[int, tuple[str, int]] = {}
        total, highest, at_highest = 0, Peak(0, "", Counter()), {}
        is_rising = False
        for index, (_, phase, operation, address, size) in enumerate(events):
            if size > 0 and index not in left_out and size not in left_out_sizes:
                live[address] = (f"{phase}{operation}", size)
                total += size
                if total > highest.size_bytes and phase != ignored_phase:
                    highest, is_rising = Peak(total, f"{phase}{operation}", Counter()), True
            elif size < 0 and address in live:
                if is_rising:
                    at_highest, is_rising = dict(live), False
                total -= live.pop(address)[1]
        for maker, size in (live if is_rising else at_highest).values():
            highest.made_by[maker] += size
        return highest

    return Trace(peak(set(), None), peak(on_host, "start-up"))


@contextmanager
def fake_group(rank: int, num_ranks: int) -> Iterator[None]:
    import deepspeed
    from deepspeed.runtime.zero import partitioned_param_coordinator
    from deepspeed.utils import groups

    place = {"RANK": rank, "LOCAL_RANK": 0, "WORLD_SIZE": num_ranks, "LOCAL_SIZE": 1}
    dist.init_process_group("fake", store=FakeStore(), rank=rank, world_size=num_ranks)
    reduce_scatter = dist.reduce_scatter_tensor

    def zeroing_broadcast(tensor: torch.Tensor, *_, **__) -> None:
        tensor.data.zero_()

    def zeroing_reduce_scatter(output: torch.Tensor, *arguments, **keywords):
        work = reduce_scatter(output, *arguments, **keywords)
        output.zero_()
        return work

    try:
        with (
            mock.patch.dict(os.environ, {name: str(value) for name, value in place.items()}),
            mock.patch.object(deepspeed.comm.comm, "cdb", None),
            mock.patch.object(groups, "_WORLD_GROUP", None),
            mock.patch.object(partitioned_param_coordinator, "assert_ints_same_as_other_ranks"),
            # The fake group leaves what it receives as it was, and leftover NaNs would skip the update.
            mock.patch.object(dist, "broadcast", zeroing_broadcast),
            mock.patch.object(dist, "reduce_scatter_tensor", zeroing_reduce_scatter),
        ):
            yield
    finally:
        dist.destroy_process_group()


@contextmanager
def _without_arithmetic() -> Iterator[None]:
    def results_only(operator):
        def kernel(*arguments, **keywords):
            def on_meta(value):
                return value.to("meta") if isinstance(value, torch.Tensor) else value

            results = operator(*map(on_meta, arguments), **{key: on_meta(value) for key, value in keywords.items()})
            if isinstance(results, torch.Tensor):
                return torch.zeros_like(results, device="cpu")
            return tuple(torch.zeros_like(result, device="cpu") for result in results)

        return kernel

    aten = torch.ops.aten
    fused = "_scaled_dot_product_flash_attention_for_cpu"
    with torch.library._scoped_library("aten", "IMPL") as library, warnings.catch_warnings():
        warnings.filterwarnings("ignore", message="Warning only once for all operators")
        for name in ("mm", "addmm", "bmm", fused, f"{fused}_backward"):
            library.impl(name, results_only(getattr(aten, name).default), "CPU")
        library.impl("mm.out", lambda *_, out: out.zero_(), "CPU")
        library.impl("addmm_", lambda tensor, *_, **__: tensor, "CPU")
        library.impl("bernoulli_.float", lambda tensor, *_, **__: tensor.fill_(1), "CPU")
        yield


@contextmanager
def _saving_as_on_cuda() -> Iterator[None]:
    """There, dropout keeps a mask of bytes, and attention drops out inside its kernel and keeps no scores."""
    attend = functional.scaled_dot_product_attention

    def dropout(tensor: torch.Tensor, p: float, training: bool, inplace: bool = False) -> torch.Tensor:
        return _MaskedAsOnCuda.apply(tensor) if training and p else tensor

    with (
        mock.patch.object(functional, "dropout", dropout),
        mock.patch.object(attention, "has_fused_dropout", return_value=True),
        mock.patch.object(
            functional, "scaled_dot_product_attention", lambda *a, **k: attend(*a, **k | {"dropout_p": 0})
        ),
    ):
        yield


class _MaskedAsOnCuda(torch.autograd.Function):
    @staticmethod
    def forward(ctx, tensor: torch.Tensor) -> torch.Tensor:
        ctx.save_for_backward(torch.ones_like(tensor, dtype=torch.bool))
        return tensor.clone()

    @staticmethod
    def backward(ctx, gradient: torch.Tensor) -> torch.Tensor:
        assert ctx.saved_tensors  # reading them is what starts a recomputation
        return gradient.clone()
