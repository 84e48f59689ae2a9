"""Before any plan is made, each node of an outside launch says what it has, and whether it sees the run's folder."""

import os
import secrets
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path

import torch.distributed as dist
from pydantic import BaseModel

from ds_finetune.errors import Faults, TrainingError
from ds_finetune.planning.gpus import Gpu, detect_gpus
from ds_finetune.planning.host import nearest_existing
from ds_finetune.planning.nodes import LaunchedRanks, Node
from ds_finetune.runs.files import PARTIAL_SUFFIX
from ds_finetune.runs.record import installed_versions

PROBE_KEY = "probe"
PROBE_PATIENCE_SECONDS = 5  # a network file system can take a moment to show a new file


class NodeReport(BaseModel):
    node: Node
    faults: list[str]
    sees_probe: bool
    versions: dict[str, str | None]


def launched_ranks() -> LaunchedRanks:
    in_all = os.environ["WORLD_SIZE"]
    on_this_node = os.environ.get("LOCAL_WORLD_SIZE") or os.environ.get("LOCAL_SIZE") or in_all
    return LaunchedRanks(on_this_node=int(on_this_node), in_all=int(in_all))


def meet_other_nodes(store: dist.Store, folder: Path, faults: Faults) -> LaunchedRanks:
    """For the first rank."""
    launched, reports = launched_ranks(), []
    rank = launched.on_this_node
    if rank == launched.in_all:
        return launched
    with _probe_near(folder) as probe:
        store.set(PROBE_KEY, str(probe or ""))
        while rank < launched.in_all:  # launchers number the ranks node by node
            try:
                reports.append(NodeReport.model_validate_json(store.get(f"node/{rank}")))
            except dist.DistError:
                raise TrainingError(f"Rank {rank} did not join.\nLook at the launcher's output on its node.") from None
            rank += reports[-1].node.num_ranks
    for report in reports:
        _check(report, folder, faults)
    return replace(launched, other_nodes=tuple(report.node for report in reports))


def report_this_node(store: dist.Store) -> None:
    """For the first rank of every other node."""
    probe, faults = os.fsdecode(store.get(PROBE_KEY)), Faults()
    gpus: tuple[Gpu, ...] = ()
    with faults.collecting():
        gpus = detect_gpus()
    report = NodeReport(
        node=Node.here(launched_ranks().on_this_node, gpus, are_ranks_started=True),
        faults=faults.messages,
        sees_probe=not probe or _appears(Path(probe)),
        versions=installed_versions(),
    )
    store.set(f"node/{os.environ['RANK']}", report.model_dump_json())


def _check(report: NodeReport, folder: Path, faults: Faults) -> None:
    name = report.node.name
    for message in report.faults:
        faults.add(f"On {name}: {message}")
    if not report.sees_probe:
        faults.add(
            f"The node {name} does not share the run's folder, {folder.absolute()}.\n"
            "Give an --output-dir on storage that all nodes have mounted at the same path."
        )
    for package, version in installed_versions().items():
        if report.versions.get(package) != version:
            faults.add(
                f"The node {name} has {package} {report.versions.get(package)}, but the first has {version}.\n"
                "Install the same version on all nodes."
            )


@contextmanager
def _probe_near(folder: Path) -> Iterator[Path | None]:
    """A fresh name, so that no stale copy of the folder can pass. None where later checks will refuse the folder."""
    probe = nearest_existing(folder).absolute() / f".probe-{secrets.token_hex(8)}{PARTIAL_SUFFIX}"
    with suppress(OSError):
        probe.touch()
    try:
        yield probe if os.path.exists(probe) else None  # noqa: PTH110
    finally:
        with suppress(OSError):
            probe.unlink()


def _appears(path: Path) -> bool:
    deadline = time.monotonic() + PROBE_PATIENCE_SECONDS
    while time.monotonic() < deadline:
        with suppress(OSError):
            if path in path.parent.iterdir() or path.exists():  # listing also refreshes NFS's cache
                return True
        time.sleep(0.2)
    return False
