"""The three launchers and the Python API, as processes of their own."""

import json
import os
import pty
import shutil
import socket
from contextlib import suppress
from pathlib import Path

import pytest
from safetensors.torch import load_file, save_file

import ds_finetune
from benchmarks.one_launch import ROOT
from ds_finetune.runs.files import read_lines
from ds_finetune.runs.folder import RunFolder
from tests.processes import BIN, DOORS, RUN, TIMEOUT_SECONDS, command, finish, started

pytestmark = pytest.mark.slow


def losses(folder):
    return [line.get("loss", line.get("eval_loss")) for line in read_lines(folder.metrics_file)]


@pytest.fixture
def request_flags(tiny_model, story):
    return ["--model", tiny_model, "--train-file", story, "--ds", ROOT / "ds_configs/zero3.json", "--dropout", 0]


@pytest.fixture(scope="module")
def through_the_api(tiny_model, story, tmp_path_factory):
    folder = tmp_path_factory.mktemp("api")
    return ds_finetune.train(
        ds_finetune.RunConfig(model=tiny_model, train_file=story, dropout=0, max_steps=3, output_dir=folder)
    )


def test_the_api_returns_the_result(through_the_api):
    assert through_the_api.num_steps == 3
    assert through_the_api.final_eval_loss < through_the_api.initial_eval_loss
    assert (through_the_api.output_dir / "model.safetensors").is_file()


@pytest.mark.parametrize("door", DOORS)
def test_every_door_gives_the_same_run_without_a_compiler(door, request_flags, through_the_api):
    if door == "ds-finetune":
        Path("random.py").write_text("raise SystemExit('a file of the user was imported')")
    code, out, err = finish(command(door, *request_flags, "--max-steps", 3), env=os.environ | {"PATH": str(BIN)})
    assert code == 0, err
    assert losses(RUN) == pytest.approx(losses(RunFolder(through_the_api.output_dir)), abs=1e-5)
    assert RUN.read().state == "done"
    for once in ("Model ", "2 CPU processes, fp32, ZeRO stage 3", "step 0: held-out", "step 3/3  loss"):
        assert err.count(once) == 1, err
    assert "0:00:00 left" in err
    assert err.count("host: predicted") == 1
    assert RUN.read().measured.host_bytes > 2**28
    assert out.count(f"The model is in {RUN.path}") == 1
    assert "\x1b" not in err
    assert "Loading weights" in RUN.rank_log(0).read_text()
    assert "Loading weights" not in out + err


def test_a_terminal_gets_a_bar_while_standard_output_is_only_json_and_port_29500_may_be_taken(request_flags):
    screen, terminal = pty.openpty()
    environment = os.environ | {"TERM": "xterm", "COLUMNS": "80"}
    with socket.socket() as usual_port:
        with suppress(OSError):  # then something else has taken it
            usual_port.bind(("127.0.0.1", 29500))
            usual_port.listen()
        arguments = command("ds-finetune", *request_flags, "--max-steps", 20, "--json")
        with started(arguments, stderr=terminal, env=environment) as process:
            os.close(terminal)
            shown = b""
            with suppress(OSError):  # how a terminal says that it is closed
                while chunk := os.read(screen, 65536):
                    shown += chunk
            out, _ = process.communicate(timeout=TIMEOUT_SECONDS)
    assert json.loads(out).keys() == {"output_dir", "num_steps", "initial_eval_loss", "final_eval_loss"}
    assert all(word in shown.decode() for word in ("━", "tokens/s", "left"))


@pytest.mark.parametrize("door", DOORS)
def test_bad_settings_are_reported_once(door, request_flags):
    code, _, err = finish(command(door, *request_flags, "--epochs", "0"))
    assert err.count("error: --epochs") == 1
    assert not RUN.path.exists()
    if door == "torchrun":  # it rewrites exit codes, and adds a traceback of its own
        assert code != 0
    else:
        assert code == 2
        assert "Traceback" not in err


@pytest.mark.parametrize(
    ("door", "fault", "words"),
    [
        ("ds-finetune", "nan", "The loss is not finite"),
        ("deepspeed", "nan", "The loss is not finite"),
        ("ds-finetune", "missing", "lack transformer.ln_f.weight"),
        ("deepspeed", "missing", "lack transformer.ln_f.weight"),
    ],
)
def test_a_failure_on_all_ranks_or_on_one_is_one_message_and_exit_1(door, fault, words, tiny_model, story):
    path = Path(shutil.copytree(tiny_model, "model"), "model.safetensors")
    weights = {name: tensor.clone() for name, tensor in load_file(path).items()}
    gain = weights.pop("transformer.ln_f.weight")
    save_file(weights | ({"transformer.ln_f.weight": gain * float("nan")} if fault == "nan" else {}), path)
    code, _, err = finish(command(door, "--model", "model", "--train-file", story))
    assert code == 1
    assert err.count("error: ") == err.count(words) == 1, err
    assert "Traceback" not in err
    assert RUN.read().state == "failed"


@pytest.mark.usefixtures("distilgpt2")
def test_the_demonstration():
    code, out, err = finish([BIN / "ds-finetune", "train", "--json"])
    assert code == 0, err
    result = json.loads(out)
    assert Path(result["output_dir"]).parent == Path("runs")
    assert result["final_eval_loss"] < result["initial_eval_loss"] - 1
    assert "this is a demonstration" in err
    assert "Before    Night 61." in err
    assert "After     Night 61. Wind:" in err
