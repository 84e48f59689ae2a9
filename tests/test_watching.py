"""`status` and `report`, on the stored run with its metrics rewritten."""

import json
import os
import re
import shutil
import subprocess
import threading
import time
from html.parser import HTMLParser
from pathlib import Path

import pytest
from filelock import FileLock

from ds_finetune.runs.files import append_line, read_lines
from ds_finetune.runs.folder import RunFolder
from ds_finetune.runs.locks import LEADER_LOCK
from ds_finetune.watching.charts import ticks
from ds_finetune.watching.trend import trend_of

STORED = Path(__file__).with_name("fixtures") / "format_1"
HOSTILE = "</td><script>document.title='ran'</script><img src=x onerror=\"document.title='ran'\"> [bold]&amp; \x1b[2J"


def make_run(name="run", held_out=(3.0, 2.5, 2.2), num_steps=1000, **changes):
    (source,) = (path.parent for path in STORED.rglob("run.json"))
    folder = RunFolder(Path(shutil.copytree(source, name)))
    update = next(line for line in read_lines(folder.metrics_file) if "loss" in line)
    folder.metrics_file.write_text("")
    for step in range(10 * (len(held_out) - 1) + 1):
        if step:
            measured = {"seconds": 2.0, "tokens": 500, "host_memory_bytes": 2**30}
            append_line(folder.metrics_file, update | measured | {"step": step, "loss": 4 - step / 100})
        if step % 10 == 0:
            append_line(folder.metrics_file, {"step": step, "eval_loss": held_out[step // 10]})
    schedule = folder.read().schedule.model_copy(update={"num_steps": num_steps, "peak_learning_rate": 6e-5})
    fields = {"state": "running", "stop_reason": None, "activity": None, "schedule": schedule} | changes
    folder.change(lambda record: record.model_copy(update=fields))
    folder.heartbeat_file.touch()
    return folder


@pytest.mark.parametrize(
    ("losses", "trend"),
    [
        ([3.0], None),
        ([3.0, 2.5], "falling"),
        ([3.0, 2.5, 2.4, 2.35, 2.33], "falling"),
        ([3.0, 2.5, 2.3, 2.32], "falling"),
        ([3.0, 2.5, 2.499, 2.501, 2.498], "flat"),
        ([3.0, 2.5, 2.52, 2.54], "rising"),
        ([3.0, 2.5, 2.9], "rising"),
        ([3 - step / 1000 for step in range(300)], "falling"),
    ],
)
def test_the_trend(losses, trend):
    assert trend_of(list(enumerate(losses))) == trend


def test_a_run_is_running_stalled_or_dead_by_its_lock_and_heartbeat(cli):
    run = make_run()

    def state():
        return cli("status", run.path, "--json").json["state"]

    assert state() == "stopped"
    assert "ds-finetune resume run" in cli("status", run.path).out
    with FileLock(run.path / LEADER_LOCK):
        assert state() == "running"
        os.utime(run.heartbeat_file, (0, time.time() - 200))
        assert state() == "stalled"
        run.update(activity="Loading the model")
        assert state() == "running"
    run.update(start=run.read().start.model_copy(update={"host": "a node whose lock cannot be seen", "slurm_job": "7"}))
    assert state() == "running"
    os.utime(run.heartbeat_file, (0, time.time() - 86_400))
    assert state() == "stopped"
    assert "squeue -j 7" in cli("status", run.path).out
    run.fail("The disk is full.")
    assert "failed: The disk is full." in cli("status", run.path).out


def test_progress_checkpoint_mirror_and_sample(cli):
    run = make_run(mirrored_step=1)
    run.update(settings=run.read().settings.model_copy(update={"remote": "s3://bucket/run"}))
    append_line(run.samples_file, {"step": 20, "prompt": "Hi", "text": HOSTILE})
    status, text = cli("status", run.path, "--json").json, cli("status", run.path).out
    assert (status["step"], status["seconds_left"], status["tokens_per_second"]) == (20, 2 * 980, 250)
    assert status["loss"] < status["earlier_loss"]
    assert (status["checkpoint_step"], status["mirror_lag_steps"], status["advice"]) == (3, 2, [])
    assert status["sample"]["text"] == HOSTILE
    assert all(words in text for words in ("0:32:40 left", "2 steps behind", "[bold]&amp; \\x1b[2J"))
    assert cli("status", "elsewhere").is_refusal("not a run folder")


def test_the_advice_is_a_command_that_works_and_is_not_repeated_at_once(cli):
    run = make_run("my run", (3.0, 2.5, 2.499, 2.501), state="stopped")
    assert all(words in cli("status", run.path).out for words in ("has flattened", "(peak 6e-05)"))
    assert cli("status", run.path, "--json").json["advice"][0] == "ds-finetune adjust 'my run' --learning-rate 2e-05"
    assert cli("adjust", "my run", "--learning-rate", "2e-05").code == 0
    assert "ds-finetune adjust" not in cli("status", run.path).out


def test_following_ends_with_the_run(cli):
    run = make_run()
    with FileLock(run.path / LEADER_LOCK):
        threading.Timer(1.5, run.update, kwargs={"state": "done"}).start()
        outcome = cli("status", run.path, "--follow", "--json")
    assert [json.loads(line)["state"] for line in outcome.out.splitlines()] == ["running", "done"]


@pytest.mark.parametrize("bounds", [(0, 0), (2.5, 2.5), (0, 5e-5), (2.31, 2.34), (0, 1), (3, 1e30), (-2, 7)])
def test_an_axis_encloses_its_values(bounds):
    values = ticks(*bounds, 5)
    assert values[0] <= bounds[0] <= bounds[1] <= values[-1] * (1 + 1e-9)
    assert 2 <= len(values) <= 8


def test_a_report_replaces_only_a_report_and_stays_small(cli):
    run = make_run(held_out=[2.0] * 500, num_steps=5000)
    assert cli("report", run.path, "--json").json == cli("report", run.path, "--json").json
    assert (run.path / "report.html").stat().st_size < 100_000
    assert cli("report", run.path, "--output", run.record_file).is_refusal("not a report of ours")
    assert cli("report", run.path, "nowhere").is_refusal("nowhere is not a run folder")
    run.metrics_file.write_text("")
    assert (cli("report", run.path).code, cli("status", run.path).code) == (0, 0)


class Page(HTMLParser):
    def __init__(self, text):
        super().__init__()
        self.elements, self.text = [], ""
        self.feed(text)

    def handle_starttag(self, tag, attributes):
        self.elements.append((tag, dict(attributes)))

    def handle_data(self, data):
        self.text += data

    def count(self, kind):
        return sum(attributes.get("class") == kind for _, attributes in self.elements)


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("chromium"), reason="needs Chromium")
def test_in_chromium_two_runs_are_overlaid_and_users_text_stays_text(cli):
    runs = [make_run("<b>one&", (3.0, 2.5, 2.6, 2.7)), make_run('two"><i>', (3.0, None, 2.4))]
    append_line(runs[0].samples_file, {"step": 10, "prompt": HOSTILE, "text": HOSTILE})
    runs[0].note("resume", 10, HOSTILE)
    runs[1].note("adjust", 15, "a lower rate")
    assert cli("report", *(run.path for run in runs)).code == 0
    # The page forbids scripts, so a copy without that rule is asked where the browser has put things.
    measure = """<script>document.body.dataset.drawn = [...document.querySelectorAll('polyline')].filter(line => {
        const box = line.getBoundingClientRect(), frame = line.closest('svg').getBoundingClientRect();
        return box.width > 100 && box.top >= frame.top && box.bottom <= frame.bottom && box.right <= frame.right;
    }).length; document.body.dataset.overflow = document.documentElement.scrollWidth > innerWidth</script></body>"""
    source = Path("report.html").read_text()
    Path("open.html").write_text(re.sub("<meta http-equiv.*", "", source).replace("</body>", measure))
    options = ["--headless", "--disable-gpu", "--disable-quic", "--no-first-run", "--disable-background-networking"]
    options += ["--disable-component-update", "--disable-sync", "--host-resolver-rules=MAP * ~NOTFOUND"]
    options += [f"--user-data-dir={Path.cwd() / 'profile'}", *["--no-sandbox"] * (os.geteuid() == 0)]
    command = ["chromium", *options, "--dump-dom", Path("open.html").absolute().as_uri()]
    page = Page(subprocess.run(command, capture_output=True, text=True, timeout=120, check=True).stdout)

    tags, body = [tag for tag, _ in page.elements], dict(page.elements)["body"]
    assert (tags.count("script"), tags.count("img"), tags.count("i"), tags.count("svg")) == (1, 0, 0, 5)
    assert not any({"src", "href"} & attributes.keys() for _, attributes in page.elements)
    assert (int(body["data-drawn"]), body["data-overflow"]) == (tags.count("polyline"), "false")
    assert [page.count(kind) for kind in ("dots run0", "dots run1", "mark run0", "mark run1")] == [1, 1, 5, 5]
    assert page.count("dashed run0") == 1
    assert page.text.strip().startswith('<b>one&, two"><i>')
    assert HOSTILE.replace("\x1b", "\\x1b") in page.text
    assert "is rising" in page.text
