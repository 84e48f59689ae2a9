"""TensorBoard and Weights & Biases, offline, through a stop, a kill and a resume."""

import importlib.util
import json
import os

import pytest

from ds_finetune.runs.files import read_lines
from tests.processes import RUN, TIMEOUT_SECONDS, column, command, events, finish, started, wait_for

OFFLINE = {"WANDB_MODE": "offline", "WANDB_ERROR_REPORTING": "false"}


def tensorboard_curve(tag):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    found = EventAccumulator(str(RUN.path / "tensorboard"), size_guidance={"scalars": 0}).Reload()
    return [(event.step, event.value) for event in found.Scalars(tag)]


def wandb_records(path):
    """The file is in LevelDB's log format: blocks of 32 KiB, in which each piece has a header of 7 bytes."""
    from wandb.proto.wandb_internal_pb2 import Record

    content, offset, whole = path.read_bytes(), 7, b""
    while offset + 7 <= len(content):
        if (room := -offset % 32768) and room < 7:
            offset += room
            continue
        size, kind = int.from_bytes(content[offset + 4 : offset + 6], "little"), content[offset + 6]
        whole += content[offset + 7 : offset + 7 + size]
        offset += 7 + size
        if kind in (1, 4):  # a whole record, or its last piece
            yield Record.FromString(whole)
            whole = b""


def wandb_curve(key):
    for path in sorted(RUN.path.glob(f"wandb/offline-run-*/run-{RUN.read().run_id}.wandb")):
        for history in (record.history for record in wandb_records(path) if record.HasField("history")):
            values = {item.key or ".".join(item.nested_key): json.loads(item.value_json) for item in history.item}
            if key in values:
                yield history.step.num, values[key]


@pytest.mark.slow
def test_the_curves_go_on_after_a_resume_and_a_trackers_failure_is_only_a_warning(tiny_model, story):
    flags = ["--model", tiny_model, "--train-file", story, "--lr-schedule", "constant", "--eval-every", 5]
    flags += ["--track", "tensorboard", "--track", "wandb"]
    RUN.path.mkdir()
    (RUN.path / "tensorboard").touch()  # where its folder has to go
    first = command("ds-finetune", *flags, "--max-steps", 10**6, "--overwrite-output-dir", num_ranks=1)
    with started(first, env=os.environ | OFFLINE) as process:
        wait_for(lambda: events("warning") and RUN.last_step() > 12, process)
        process.terminate()
        _, err = process.communicate(timeout=TIMEOUT_SECONDS)
    assert process.returncode == 75
    assert err.count("warning: --track") == err.count("--track tensorboard has failed") == 1, err

    (RUN.path / "tensorboard").unlink()
    num_steps = RUN.last_step() + 7
    code, _, err = finish([first[0], "resume", RUN.path, f"--max-steps={num_steps}"], env=os.environ | OFFLINE)
    assert (code, "warning" in err) == (0, False), err
    lines = read_lines(RUN.metrics_file)
    for tag, name in (("train/loss", "loss"), ("eval/loss", "eval_loss")):
        assert list(wandb_curve(tag)) == [(line["step"], line[name]) for line in lines if name in line]
        steps, values = zip(*tensorboard_curve(tag), strict=True)
        assert list(steps) == [line["step"] for line in lines if name in line]
        assert values == pytest.approx(column(RUN, name))


def test_tensorboard_shows_a_redone_update_once():
    from ds_finetune.watching.trackers import TensorBoard

    for losses in ([3.0, 2.0, 9.0], [3.0, 2.0, 1.0, 0.5]):
        tracker = TensorBoard(RUN, None)
        for step, loss in enumerate(losses):
            tracker.log(step, 0, {"train/loss": loss})
        tracker.close()
    assert tensorboard_curve("train/loss") == list(enumerate(losses))


def test_a_tracker_that_is_not_installed_is_refused_at_the_start(dry_run, monkeypatch):
    find_spec = importlib.util.find_spec
    monkeypatch.setattr(importlib.util, "find_spec", lambda name, *a: None if name == "wandb" else find_spec(name, *a))
    assert dry_run("--report_to", "wandb").is_refusal("pip install wandb")
