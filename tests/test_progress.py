import io
import threading

import pytest

from benchmarks.synthetic import gpt2_config
from ds_finetune.models.shape import ModelShape
from ds_finetune.models.tuning import Tuning
from ds_finetune.planning.timing import model_flops
from ds_finetune.runs.console import make_console, print_labelled
from ds_finetune.runs.files import LineReader, append_line
from ds_finetune.training.meters import Sampled
from ds_finetune.units import format_clock


def test_a_users_text_is_neither_markup_nor_a_terminal_command():
    shown = io.StringIO()
    print_labelled(make_console(shown), [("After", "[bold]a[/b] :smile: \x1b[2J\nb")])
    assert shown.getvalue() == "After     [bold]a[/b] :smile: \\x1b[2J\n          b\n"


def test_a_line_is_read_once_and_only_when_it_is_whole(tmp_path):
    path = tmp_path / "metrics.jsonl"
    reader = LineReader(path)
    append_line(path, {"loss": float("nan")})
    with path.open("a", buffering=1) as file:
        print('{"loss"', end="", file=file, flush=True)
        assert reader.new_lines() == [{"loss": None}]
        print(": 2}", file=file)
    assert reader.new_lines() == [{"loss": 2}]


def test_durations():
    assert [format_clock(seconds) for seconds in (59.6, 100 * 3600 + 61)] == ["0:01:00", "100:01:01"]


def test_a_sampled_value_is_the_mean_since_it_was_last_read():
    readings, is_done = [1.0, 1.0, 1.0, 0.0], threading.Event()

    def read():
        if threading.current_thread() is threading.main_thread():
            return 0.5
        if not readings:
            is_done.set()
            threading.Event().wait()
        return readings.pop()

    sampled = Sampled(read, 0)
    assert is_done.wait(60)
    assert [sampled.mean(), sampled.mean()] == [0.75, 0.5]


def test_the_model_flops_are_six_a_parameter_and_the_attention():
    shape = ModelShape.from_config(gpt2_config("774M").to_dict())
    expected = 6 * shape.num_parameters + 12 * 36 * 1280 * 1024
    assert model_flops(shape, Tuning(), 1024, 1, 1) == pytest.approx(expected, rel=0.002)
