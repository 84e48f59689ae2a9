import json
import shutil
from contextlib import closing, suppress
from pathlib import Path

import pytest
import s3fs

from ds_finetune.mirroring.mirror import Mirror
from ds_finetune.mirroring.remote import Remote, without_secrets
from ds_finetune.runs.folder import RunFolder
from tests.processes import BIN, RUN, TIMEOUT_SECONDS, command, cut_back, events, finish, learned, started, wait_for
from tests.s3_server import WEED, Relay, seaweedfs

SECRET = "a-dummy-secret-key"
URL = "s3://bucket/runs/first"


@pytest.fixture
def relay(tmp_path_factory, monkeypatch):
    if not WEED:
        pytest.skip("SeaweedFS is not installed; .ci/run shows how")
    # The server takes these as its own credentials.
    environment = {"ACCESS_KEY_ID": "dummy-id", "SECRET_ACCESS_KEY": SECRET, "EC2_METADATA_DISABLED": "true"}
    for name, value in (environment | {"MAX_ATTEMPTS": "1"}).items():
        monkeypatch.setenv(f"AWS_{name}", value)
    monkeypatch.setenv("NO_PROXY", "127.0.0.1")
    with seaweedfs(tmp_path_factory.mktemp("s3")) as port, closing(Relay(port)) as relay:
        monkeypatch.setenv("AWS_ENDPOINT_URL", relay.url)

        def is_ready():
            with suppress(Exception):
                storage = s3fs.S3FileSystem()
                storage.makedirs("bucket", exist_ok=True)
                storage.pipe_file("bucket/ready", b"yes")
                return True

        wait_for(is_ready)
        yield relay


@pytest.mark.slow
def test_an_outage_delays_the_mirror_and_a_new_machine_resumes_from_it_alone(relay, tiny_model, story):
    model, data = shutil.copytree(tiny_model, "model"), shutil.copy(story, "story.txt")
    flags = ["--model", model, "--train-file", data, "--save-every", 20, "--remote", URL, "--cache-dir", "cache"]
    with started(command("ds-finetune", *flags, "--max-steps", 100_000, num_ranks=1)) as process:
        wait_for(lambda: events("mirror"), process)
        relay.cut_on = b"adam.exp_avg."  # the header of a checkpoint's file
        (warning,) = wait_for(lambda: events("warning"), process)
        wait_for(lambda: RUN.last_step() > warning["step"] + 60, process)
        relay.is_cut = False
        process.terminate()
        _, err = process.communicate(timeout=TIMEOUT_SECONDS)
    assert process.returncode == 75, err
    remote = Remote(URL)
    sizes = remote.sizes()
    kept = {str(path.relative_to(RUN.path)) for path in RUN.checkpoints.path.glob("*/*")}
    assert {name for name in sizes if name.startswith("checkpoints/")} == kept
    assert "is behind" in err
    assert not any(SECRET.encode() in path.read_bytes() for path in RUN.path.rglob("*") if path.is_file())

    # The new machine has no model, data or cache. Its line is cut just as the finished model is sent.
    step, history, new = RUN.last_step(), learned(RUN), RunFolder(Path("new"))
    for path in (model, "cache", RUN.path):
        shutil.rmtree(path)
    Path(data).unlink()
    resume = [BIN / "ds-finetune", "resume", "new", "--remote", URL, "--max-steps", str(step + 3)]
    relay.cut_on = b"PUT /bucket/runs/first/model.safetensors"
    code, _, err = finish([*resume, "--stall-minutes", "0.1"])
    assert (code, new.read().state) == (75, "stopped"), err
    assert "has not reached" in err
    assert learned(new)[: len(history)] == history
    relay.is_cut = False
    assert remote.record().state != "done"
    code, _, err = finish(resume)
    assert (code, remote.record().state) == (0, "done"), err
    assert remote.read("model.safetensors") == (new.path / "model.safetensors").read_bytes()


@pytest.mark.slow
def test_a_mounted_folder_is_a_remote_too(cli, tiny_model, story):
    flags = ["train", "--model", tiny_model, "--train-file", story, "--max-steps", 4, "--remote", "drive/run"]
    assert cli(*flags, "--output-dir", "first").is_refusal("may not be mounted")
    Path("drive").mkdir()
    assert cli(*flags, "--output-dir", "first").code == 0
    drive = RunFolder(Path("drive/run"))
    assert [each.step for each in drive.checkpoints.all()] == [4, 3]
    assert not list(drive.path.rglob("*.partial"))
    assert "has finished" in cli(*flags, "--output-dir", "second").err
    assert Path("second/model.safetensors").read_bytes() == Path("first/model.safetensors").read_bytes()

    # A copy that is behind must not take the newer checkpoint away.
    behind = cut_back(RunFolder(Path("first")), "behind", 3)
    with closing(Mirror(behind, "drive/run", replaces_another_run=False)) as mirror:
        assert not mirror.finish(behind.read(), 1, lambda: False)
    assert "beyond this copy" in events("warning", behind)[-1]["message"]
    assert drive.checkpoints.survey().step == 4

    shutil.rmtree("first/checkpoints")
    record = json.loads(drive.record_file.read_text())
    drive.record_file.write_text(json.dumps(record | {"run_id": "another", "state": "stopped"}))
    assert cli(*flags, "--output-dir", "first").is_refusal("another run")
    for path in drive.checkpoints.path.glob("*/*.safetensors"):
        path.write_bytes(b"torn")
    assert cli(*flags, "--output-dir", "third").is_refusal("Every checkpoint at", "damaged")


@pytest.mark.parametrize(
    ("url", "words"),
    [
        (f"s3://id:{SECRET}@bucket/run", "holds a password"),
        (f"gs://bucket/run?token={SECRET}", "holds a password"),
        ("nothing://bucket", "no known kind"),
        ("out/inside", "one inside the other"),
        ("mine", "already holds other files"),
    ],
)
def test_bad_remotes(cli, tiny_model, story, url, words):
    Path("mine").mkdir()
    Path("mine/notes.txt").touch()
    outcome = cli("train", "--model", tiny_model, "--train-file", story, "--output-dir", "out", "--remote", url)
    assert outcome.is_refusal(words)
    assert SECRET not in outcome.err


def test_a_storages_errors_lose_their_secrets(monkeypatch):
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", SECRET)
    assert without_secrets(OSError(f"bad {SECRET} at a/b?Signature=abc")) == "bad $AWS_SECRET_ACCESS_KEY at a/b"
