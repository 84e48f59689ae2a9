"""Before a run starts: brings from the remote what this machine lacks."""

import re
import secrets
import shutil
from collections.abc import Callable
from pathlib import Path

from ds_finetune.errors import InputError
from ds_finetune.mirroring.remote import Remote, without_secrets
from ds_finetune.runs.checkpoint import MANIFEST_NAME, Checkpoint, Damaged, Manifest
from ds_finetune.runs.checkpoints import folder_name
from ds_finetune.runs.claim import other_files
from ds_finetune.runs.files import PARTIAL_SUFFIX
from ds_finetune.runs.folder import MODEL_FILES, RunFolder

# Only names of these kinds are fetched, so that a remote cannot write anywhere else.
_REPORTS_AND_INPUTS = re.compile(r"(metrics|samples|events)\.jsonl|inputs/\w+/\w[\w.]*")


def restore(folder: RunFolder, url: str, say: Callable[[str], None]) -> None:
    has_own_run = folder.holds_a_run()
    try:
        _restore(folder, Remote(url), say, has_own_run)
    except InputError:
        raise
    except Exception as error:  # each storage library has its own classes
        cause = f"--remote {url} cannot be read: {without_secrets(error)}"
        if not has_own_run:  # starting afresh might throw days of work away
            raise InputError(f"{cause}\nCheck the URL, the credentials and the connection.") from None
        say(f"warning: {cause}. Going on from this machine's copy.")


def _restore(folder: RunFolder, remote: Remote, say: Callable[[str], None], has_own_run: bool) -> None:
    sizes = remote.sizes()
    other_place = "Choose another --remote, or pass --overwrite-output-dir to `train` to start again."
    if "run.json" not in sizes:
        if any(not name.endswith(PARTIAL_SUFFIX) for name in sizes):
            raise InputError(f"--remote {remote.url} already holds other files.\n{other_place}")
        return
    record, manifests = remote.record(), remote.manifests(sizes)
    is_same_run = has_own_run and folder.read().run_id == record.run_id
    if not is_same_run and not any(name.endswith(MANIFEST_NAME) for name in sizes) and record.state != "done":
        return  # it saved nothing, so it may be replaced
    has_own_work = (
        (folder.checkpoints.all() or folder.read().exported_step) if has_own_run else other_files(folder.path)
    )
    if not is_same_run and has_own_work:
        raise InputError(f"--remote {remote.url} holds another run than {folder.path} does.\n{other_place}")

    survey = folder.checkpoints.survey()
    newer = [manifest for step, manifest in sorted(manifests.items(), reverse=True) if step > survey.step]
    if is_same_run and not newer:
        return
    staging = folder.path / f".{secrets.token_hex(4)}{PARTIAL_SUFFIX}"
    try:
        fetched = next((found for each in newer if (found := _fetch(remote, each, staging, say))), None)
        for manifest in newer if fetched or is_same_run else ():
            if manifest.step > (fetched.step if fetched else 0):  # marked, so that the mirror may replace it
                (folder.checkpoints.path / f"damaged-remote-{folder_name(manifest.step)}").mkdir(
                    parents=True, exist_ok=True
                )
        if not fetched and is_same_run:
            return
        if not fetched and record.state != "done":
            raise InputError(f"Every checkpoint at {remote.url} is damaged.\n{other_place}")
        is_done = record.state == "done"
        names = [name for name in sizes if _REPORTS_AND_INPUTS.fullmatch(name) or (is_done and name in MODEL_FILES)]
        names = ["run.json", *(name for name in names if not name.endswith(PARTIAL_SUFFIX))]
        for name in names:
            remote.download(name, staging / name)
        for name in names:
            (folder.path / name).parent.mkdir(parents=True, exist_ok=True)
            (staging / name).replace(folder.path / name)
        if fetched:
            for damaged in survey.damaged:
                folder.checkpoints.set_aside(damaged, "damaged")
            folder.checkpoints.path.mkdir(exist_ok=True)
            folder.checkpoints.publish(fetched.path, fetched.step)
    finally:
        shutil.rmtree(staging, ignore_errors=True)


def _fetch(remote: Remote, manifest: Manifest, staging: Path, say: Callable[[str], None]) -> Checkpoint | None:
    say(f"Fetching step {manifest.step} from {remote.url}")
    checkpoint = Checkpoint(staging / folder_name(manifest.step))
    try:
        for name in (*manifest.files, MANIFEST_NAME):
            remote.download(f"checkpoints/{checkpoint.path.name}/{name}", checkpoint.path / name)
        checkpoint.verified()
    except (Damaged, FileNotFoundError) as how:
        say(f"warning: The remote's {checkpoint.path.name} is damaged, and is passed over: {how}.")
        shutil.rmtree(checkpoint.path, ignore_errors=True)
        return None
    return checkpoint
