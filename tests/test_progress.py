import io

from ds_finetune.runs.console import make_console, print_labelled
from ds_finetune.runs.files import LineReader, append_line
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
