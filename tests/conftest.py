import json
import os
from dataclasses import dataclass
from pathlib import Path

import pytest
from huggingface_hub import constants
from hypothesis import settings

from benchmarks.synthetic import protein_tokenizer, write_random_model
from ds_finetune import InputError, RunConfig, train
from ds_finetune.cli.main import main
from ds_finetune.models.base import Pretrained
from ds_finetune.runs.folder import RunFolder
from tests.processes import NUM_STEPS

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


@pytest.fixture(scope="session", autouse=True)
def _environment(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("CUDA_VISIBLE_DEVICES", "")
        patch.setenv("GLOO_SOCKET_IFNAME", "lo")
        patch.setenv("HF_HOME", constants.HF_HOME)  # downloads stay in their usual cache, and tokens do not
        patch.setenv("HF_DATASETS_CACHE", str(tmp_path_factory.mktemp("datasets")))
        patch.setenv("XDG_CACHE_HOME", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture(autouse=True)
def _in_own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(scope="session")
def tiny_model(tmp_path_factory):
    return write_random_model(tmp_path_factory.mktemp("tiny"), "tiny")


@pytest.fixture(scope="session")
def protein_model(tmp_path_factory):
    return write_random_model(tmp_path_factory.mktemp("proteins"), "tiny", protein_tokenizer())


@pytest.fixture(scope="session")
def story(tmp_path_factory):
    path = tmp_path_factory.mktemp("story") / "story.txt"
    path.write_text("".join(f"On day {day} the tide came in, and went out again.\n\n" for day in range(40)))
    return path


@pytest.fixture(scope="session")
def undisturbed(tiny_model, story, tmp_path_factory):
    settings = {"model": tiny_model, "train_file": story, "max_steps": NUM_STEPS, "gpus": 2}
    return RunFolder(train(RunConfig(**settings, output_dir=tmp_path_factory.mktemp("undisturbed"))).output_dir)


@pytest.fixture(scope="session")
def distilgpt2():
    try:
        return Pretrained.open("distilbert/distilgpt2")
    except InputError:
        pytest.skip("distilgpt2 cannot be downloaded")


@pytest.fixture(scope="session")
def outside_data():
    if "DS_FINETUNE_DATA" not in os.environ:
        pytest.skip("DS_FINETUNE_DATA is not set")
    return Path(os.environ["DS_FINETUNE_DATA"])


@dataclass
class Outcome:
    code: int
    out: str
    err: str

    @property
    def documents(self):
        assert self.code == 0, self.err
        return [json.loads(line)["text"] for line in self.out.splitlines()]

    @property
    def json(self):
        assert self.code == 0, self.err
        return json.loads(self.out)

    def is_refusal(self, *words):
        return self.code == 2 and not self.out and all(word in self.err for word in words)


@pytest.fixture
def cli(capsys):
    """Runs the command line in this process."""

    def run(*arguments):
        capsys.readouterr()
        code = main([str(argument) for argument in arguments])
        return Outcome(code, *capsys.readouterr())

    return run


@pytest.fixture
def dry_run(cli, tiny_model, story):
    return lambda *flags: cli("train", "--dry-run", "--json", "--model", tiny_model, "--train-file", story, *flags)
