"""Runs as processes of their own, and ways to watch them."""

import shutil
import socket
import subprocess
import sys
import time
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil

from benchmarks.one_launch import ROOT
from ds_finetune.runs.files import read_lines
from ds_finetune.runs.folder import RunFolder

BIN = Path(sys.executable).parent
DOORS = ["ds-finetune", "deepspeed", "torchrun"]
RUN = RunFolder(Path("my run [1]"))
TIMEOUT_SECONDS = 240
NUM_STEPS = 160  # of the undisturbed run
OF_THE_MACHINE = {"time", "seconds", "data_wait_seconds", "tokens_per_second", "mfu", "host_memory_bytes"}
OF_THE_MACHINE |= {"gpu_utilization", "gpu_memory_bytes"}


def command(door, *flags, num_ranks=2):
    with socket.create_server(("127.0.0.1", 0)) as server:
        free_port = server.getsockname()[1]
    script = ROOT / "launch/train.py"
    start = {
        "ds-finetune": ["train", "--gpus", num_ranks],
        "deepspeed": ["--num_gpus", num_ranks, "--master_port", free_port, script],
        "torchrun": ["--standalone", "--local-addr=127.0.0.1", "--nproc-per-node", num_ranks, script],
    }[door]
    return [str(part) for part in (BIN / door, *start, "--output-dir", RUN.path, *flags)]


@contextmanager
def started(arguments, **options):
    options = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True} | options
    process = psutil.Popen(arguments, **options)
    try:
        yield process
    finally:
        if process.poll() is None:
            for leftover in [*process.children(recursive=True), process]:
                with suppress(psutil.NoSuchProcess):
                    leftover.kill()


def finish(arguments, **options):
    with started(arguments, **options) as process:
        out, err = process.communicate(timeout=TIMEOUT_SECONDS)
    return process.returncode, out, err


def wait_for(condition, process=None):
    deadline = time.monotonic() + TIMEOUT_SECONDS
    while not (found := condition()):
        assert process is None or process.poll() is None, process.communicate()
        assert time.monotonic() < deadline
        time.sleep(0.02)
    return found


def ranks_once_training(process, beyond_step=2):
    """Also after a restart, which first takes the metrics back to its checkpoint."""
    wait_for(lambda: RUN.last_step() > beyond_step and RUN.read().activity is None, process)
    ranks = [child for child in process.children(recursive=True) if "RANK" in child.environ()]
    return sorted(ranks, key=lambda rank: rank.environ()["RANK"])


def learned(folder):
    """The metrics, but for those of time and memory."""
    lines = read_lines(folder.metrics_file)
    return [{key: value for key, value in line.items() if key not in OF_THE_MACHINE} for line in lines]


def is_same_run(folder, other):
    models = [(each.path / "model.safetensors").read_bytes() for each in (folder, other)]
    assert learned(folder) == learned(other)
    return models[0] == models[1]


def events(kind, folder=RUN):
    return [event for event in read_lines(folder.events_file) if event["kind"] == kind]


def cut_back(source, target, step):
    """As a kill soon after `step` leaves it: later metrics, a torn line and half a checkpoint."""
    folder = RunFolder(Path(shutil.copytree(source.path, target)))
    for checkpoint in folder.checkpoints.all():
        if checkpoint.step > step:
            shutil.rmtree(checkpoint.path)
    (folder.path / "model.safetensors").unlink(missing_ok=True)
    folder.checkpoints.staging_folder("half").mkdir(exist_ok=True)
    with folder.metrics_file.open("a") as file:
        file.write('{"step": 11, "lo')
    folder.change(lambda record: record.model_copy(update={"state": "running", "exported_step": None}))
    return folder


def column(run, key):
    return [line[key] for line in read_lines(run.metrics_file) if key in line]
