"""One HTML page for one or more runs. It loads nothing and runs no script, and all that users wrote is escaped."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from html import escape
from importlib import resources

from ds_finetune.runs.console import printable
from ds_finetune.runs.measurement import compare_peaks
from ds_finetune.runs.verdict import memory_summary
from ds_finetune.units import GIB
from ds_finetune.watching.charts import Mark, Series, chart, colour_class
from ds_finetune.watching.history import History
from ds_finetune.watching.status import Status, status_of
from ds_finetune.watching.status_text import TRENDS

BEGINNING = '<!doctype html>\n<html lang="en"><head><meta charset="utf-8"><meta name="generator" content="ds-finetune">'
MARK_LETTERS = {"resume": "R", "restart": "R", "adjust": "A"}
WIDE, NARROW = 1040, 508
MOST_SAMPLED_STEPS = 12
MOST_EVENTS = 100


@dataclass(frozen=True)
class _Run:
    number: int
    name: str
    history: History
    status: Status

    @property
    def key(self) -> str:
        return f'<span class="key {colour_class(self.number)}">{_text(self.name)}</span>'


def report_page(histories: Sequence[History]) -> str:
    names = [history.folder.path.resolve().name for history in histories]
    if len(set(names)) < len(names):
        names = [str(history.folder.path) for history in histories]
    runs = [_Run(number, names[number], history, status_of(history)) for number, history in enumerate(histories)]
    title = _text(", ".join(names))
    style = resources.files(__package__).joinpath("report.css").read_text(encoding="utf-8")
    return "\n".join(
        [
            BEGINNING,
            """<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'">""",
            '<meta name="viewport" content="width=device-width, initial-scale=1">',
            f"<title>{title}</title><style>\n{style}</style></head><body><h1>{title}</h1>",
            _table(["Run", "State", "Held-out loss", "Tokens/s", "Model and plan"], map(_summary, runs)),
            *_advice(runs),
            f'<div class="charts">{"".join(_charts(runs))}</div>',
            "<h2>Peak memory</h2>",
            _table(["Run", "Planned", "Predicted against measured"], map(_peaks, runs)),
            *_samples(runs),
            *_events(runs),
            "</body></html>\n",
        ]
    )


def _text(value: object) -> str:
    return escape(printable(str(value)))


def _table(heads: Iterable[str], rows: Iterable[Iterable[str]], kind: str = "") -> str:
    """The cells are HTML already."""
    head = "".join(f"<th>{cell}</th>" for cell in heads)
    body = "".join(f"<tr>{''.join(f'<td>{cell}</td>' for cell in row)}</tr>" for row in rows)
    return f'<div class="scrolls"><table class="{kind}"><tr>{head}</tr>{body}</table></div>'


def _summary(run: _Run) -> list[str]:
    status, record, held_out = run.status, run.history.record, run.history.held_out
    losses = f"{held_out[0][1]:.4f} → {held_out[-1][1]:.4f}" if held_out else "nothing held out"
    if status.best_eval_loss != status.eval_loss:
        losses += f"\nlowest {status.best_eval_loss:.4f} at {status.best_eval_step:,}"
    state = f"{status.state}\nstep {status.step:,} of {status.num_steps:,}"
    speed = f"{status.tokens_per_second:,.0f}" if status.tokens_per_second else ""
    plan = f"{record.model.name}, {record.plan.describe(record.model.shape.num_layers)}"
    return [run.key, *map(_text, (state, losses, speed, plan))]


def _advice(runs: list[_Run]) -> Iterator[str]:
    for run in runs:
        said = run.status.reason if run.status.state == "failed" else TRENDS.get(run.status.trend or "")
        if said:
            commands = "".join(f"<code>{_text(command)}</code>" for command in run.status.advice)
            yield f'<p class="advice {colour_class(run.number)}"><b>{_text(run.name)}</b>: {_text(said)}{commands}</p>'


def _charts(runs: list[_Run]) -> Iterator[str]:
    marks = [
        Mark(run.number, event["step"], MARK_LETTERS[event["kind"]], printable(f"{event['kind']}: {event['message']}"))
        for run in runs
        for event in run.history.events
        if event["kind"] in MARK_LETTERS
    ]

    def section(title: str, note: str, series: list[Series], label: Callable[[float], str]) -> str:
        is_loss = title == "Loss"
        drawn = chart(series, marks, label, width=WIDE if is_loss else NARROW, from_zero=not is_loss)
        return f'<section class="{"wide" * is_loss}"><h2>{title}</h2><p class="note">{note}</p>{drawn}</section>'

    def of_each(field: str) -> list[Series]:
        return [Series(run.number, run.name, run.history.curve(field)) for run in runs]

    losses = [Series(run.number, f"{run.name}, training", run.history.curve("loss"), "faint") for run in runs]
    losses += [Series(run.number, f"{run.name}, held out", run.history.held_out, "dots") for run in runs]
    legend = " R marks a resume or restart, and A an adjusted rate." * bool(marks)
    yield section("Loss", f"By step. Held out in bold, training faint.{legend}", losses, "{:.5g}".format)
    yield section("Learning rate", "As the optimizer used it.", of_each("lr"), "{:.3g}".format)
    speeds = [
        Series(run.number, run.name, [(line["step"], line["tokens"] / line["seconds"]) for line in run.history.updates])
        for run in runs
    ]
    yield section("Throughput", "Real tokens a second, over all ranks.", speeds, "{:,.6g}".format)
    if any(run.history.record.estimate.gpu.terms and run.history.curve("gpu_memory_bytes") for run in runs):
        gpu = _memory(runs, "gpu_memory_bytes", lambda run: run.history.record.estimate.gpu.peak_allocated_bytes)
        yield section("GPU memory", "The peak so far, in GiB. The prediction is dashed.", gpu, "{:g}".format)
    host = _memory(runs, "host_memory_bytes", lambda run: run.history.record.estimate.host.required_bytes)
    yield section("Host memory", "The peak so far, in GiB. The prediction is dashed.", host, "{:g}".format)
    yield section("Gradient norm", "Before clipping.", of_each("grad_norm"), "{:.4g}".format)


def _memory(runs: list[_Run], field: str, predicted_bytes: Callable[[_Run], int]) -> list[Series]:
    series = []
    for run in runs:
        if measured := [(step, size_bytes / GIB) for step, size_bytes in run.history.curve(field)]:
            # The prediction is the last start's, as an earlier one may have had another plan.
            steps = (run.history.record.start.step, max(run.history.record.start.step, run.history.step))
            predicted = [(step, predicted_bytes(run) / GIB) for step in steps]
            series += [Series(run.number, f"{run.name}, measured", measured)]
            series += [Series(run.number, f"{run.name}, predicted", predicted, "dashed")]
    return series


def _peaks(run: _Run) -> list[str]:
    record = run.history.record
    measured = compare_peaks(record.estimate, record.measured) if record.measured else "measured when the run ends"
    return [run.key, _text(memory_summary(record.estimate)), _text(measured)]


def _samples(runs: list[_Run]) -> Iterator[str]:
    by_prompt: dict[str, dict[int, dict[int, str]]] = {}
    for run in runs:
        for sample in run.history.samples:
            by_prompt.setdefault(sample["prompt"], {}).setdefault(sample["step"], {})[run.number] = sample["text"]
    yield "<h2>Samples</h2>" * bool(by_prompt)
    for prompt, by_step in by_prompt.items():
        steps, last = sorted(by_step), MOST_SAMPLED_STEPS - 1
        shown = sorted({steps[round(index * (len(steps) - 1) / last)] for index in range(last + 1)})
        yield f"<h3>{_text(prompt)}</h3>"
        if len(shown) < len(steps):
            yield f'<p class="note">{len(shown)} of {len(steps):,} steps. All are in samples.jsonl.</p>'
        rows = ([f"{step:,}", *(_text(by_step[step].get(run.number, "").strip()) for run in runs)] for step in shown)
        yield _table(["Step", *(run.key for run in runs)], rows, "samples")


def _events(runs: list[_Run]) -> Iterator[str]:
    rows = [
        [run.key, f"{event['step']:,}", _text(event["kind"]), _text(event["message"])]
        for run in runs
        for event in [event for event in run.history.events if event["kind"] in (*MARK_LETTERS, "warning")][
            -MOST_EVENTS:
        ]
    ]
    if rows:
        yield "<h2>Events</h2>" + _table(["Run", "Step", "Kind", "What happened"], rows)
