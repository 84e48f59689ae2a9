"""Keeps the remote up to date from a thread of the process that leads the run. Training never waits for it."""

import io
import threading
import time
from collections.abc import Callable
from contextlib import ExitStack, suppress
from pathlib import Path

from ds_finetune.errors import InputError
from ds_finetune.mirroring.remote import Remote, without_secrets
from ds_finetune.runs.checkpoint import MANIFEST_NAME, Checkpoint, Damaged, Manifest
from ds_finetune.runs.checkpoints import folder_name, steps_to_drop
from ds_finetune.runs.folder import MODEL_FILES, RunFolder
from ds_finetune.runs.record import RunRecord

POLL_SECONDS = 0.2
REPORTS_SECONDS = 300  # between uploads of the metrics, when no checkpoint brings one about
FIRST_RETRY_SECONDS, LONGEST_RETRY_SECONDS = 1.0, 60.0


class Mirror:
    def __init__(self, folder: RunFolder, url: str, *, replaces_another_run: bool) -> None:
        self._folder = folder
        self._url = url
        self._replaces_another_run = replaces_another_run
        self._last_progress_time = time.monotonic()
        self._furthest_bytes: dict[str, int] = {}
        self._final_record: RunRecord | None = None
        self._is_current = threading.Event()
        self._is_closed = threading.Event()
        threading.Thread(target=self._follow, daemon=True).start()

    def finish(self, record: RunRecord, patience_seconds: float, should_give_up: Callable[[], bool]) -> bool:
        """Waits until all is uploaded, with `record` last. Returns False if nothing moved for too long."""
        self._final_record = record
        self._last_progress_time = time.monotonic()
        while not self._is_current.wait(POLL_SECONDS):
            if should_give_up() or time.monotonic() - self._last_progress_time > patience_seconds:
                return False
        return True

    def close(self) -> None:
        self._is_closed.set()

    def _follow(self) -> None:
        mirrored, mirrored_time, wait_seconds, is_failing = None, 0.0, 0.0, False
        while not self._is_closed.wait(wait_seconds):
            final_record, present = self._final_record, self._folder.checkpoints.all()
            if not final_record and present == mirrored and time.monotonic() - mirrored_time < REPORTS_SECONDS:
                continue
            try:
                self._bring_up_to_date(Remote(self._url), final_record)
            except Exception as error:  # each storage library has its own classes
                if not is_failing:
                    message = f"The mirror at {self._url} is behind, and will be tried again: {without_secrets(error)}"
                    self._folder.note("warning", self._folder.last_step(), message)
                wait_seconds = min(2 * wait_seconds, LONGEST_RETRY_SECONDS) if is_failing else FIRST_RETRY_SECONDS
                is_failing = True
                continue
            mirrored, mirrored_time, wait_seconds, is_failing = present, time.monotonic(), POLL_SECONDS, False
            if final_record:
                self._is_current.set()
                return

    def _bring_up_to_date(self, remote: Remote, final_record: RunRecord | None) -> None:
        folder, record = self._folder, self._folder.read()
        checkpoints = folder.checkpoints.all()  # listed before the metrics are read, so that those reach as far
        sizes = self._claim(remote, record)
        for path in folder.inputs.glob("*/*"):
            if sizes.get(self._name(path)) != path.stat().st_size:
                self._upload(remote, path)
        for path in (folder.metrics_file, folder.samples_file, folder.events_file):
            if path.exists():
                self._upload(remote, path)

        manifests = remote.manifests(sizes)
        for checkpoint in checkpoints:
            with suppress(Damaged, _Pruned):
                manifests[checkpoint.step] = self._upload_checkpoint(remote, checkpoint, sizes)
                self._prune(remote, manifests, record, sizes)
            if folder.checkpoints.newest_step() > checkpoints[0].step and not final_record:
                return  # the next round takes the newer one first
        if final_record and final_record.state == "done":
            for name in MODEL_FILES:
                if (folder.path / name).exists():
                    self._upload(remote, folder.path / name)
                elif name in sizes:
                    remote.remove([name])
        if final_record:
            self._upload_record(remote, final_record)

    def _claim(self, remote: Remote, record: RunRecord) -> dict[str, int]:
        """Puts our record there, and returns the sizes of the files that are there."""
        sizes = remote.sizes()
        if "run.json" in sizes and remote.record().run_id != record.run_id:
            if not self._replaces_another_run:
                raise InputError("it holds another run")
            remote.remove([name for name in sizes if name.startswith(("checkpoints/", "inputs/"))])
            sizes = remote.sizes()
        own = self._folder.checkpoints
        if ahead := [
            step for step in remote.manifests(sizes) if step > own.newest_step() and not own.has_set_aside(step)
        ]:
            raise InputError(f"it holds step {max(ahead):,}, which is beyond this copy. Stop and resume to fetch that")
        # Only the final record may say that the model is there.
        self._upload_record(remote, record.model_copy(update={"state": "running", "exported_step": None}))
        return sizes

    def _upload_checkpoint(self, remote: Remote, checkpoint: Checkpoint, sizes: dict[str, int]) -> Manifest:
        manifest = checkpoint.manifest()
        paths = [checkpoint.path / name for name in (*manifest.files, MANIFEST_NAME)]
        # No two saves share a file name, so a file that is there is the right one.
        missing = [path for path in paths[:-1] if self._name(path) not in sizes]
        if missing or self._name(paths[-1]) not in sizes:
            with ExitStack() as stack:
                try:  # opened first, so that a slow upload outlasts the checkpoint's pruning
                    files = {self._name(path): stack.enter_context(path.open("rb")) for path in (*missing, paths[-1])}
                except FileNotFoundError:
                    raise _Pruned from None
                for name, file in files.items():
                    remote.upload(file, name, self._note_progress)
            self._folder.note("mirror", checkpoint.step, f"step {checkpoint.step}: mirrored")
        if checkpoint.step > (self._folder.read().mirrored_step or 0):
            self._folder.change(lambda record: record.model_copy(update={"mirrored_step": checkpoint.step}))
        return manifest

    def _prune(self, remote: Remote, manifests: dict[int, Manifest], record: RunRecord, sizes: dict[str, int]) -> None:
        """By the local rule. It also clears what unfinished uploads left, but not of checkpoints still to come."""
        local_steps = {checkpoint.step for checkpoint in self._folder.checkpoints.all()}
        for step in [step for step in manifests if step > max(local_steps, default=step)]:
            del manifests[step]  # it has been set aside here
        losses = {step: manifest.eval_loss for step, manifest in manifests.items()}
        for step in steps_to_drop(losses, record.settings.keep_checkpoints):
            del manifests[step]
        wanted = {
            f"checkpoints/{folder_name(step)}/{name}"
            for step, manifest in manifests.items()
            for name in (*manifest.files, MANIFEST_NAME)
        }
        to_come = tuple(f"checkpoints/{folder_name(step)}/" for step in local_steps - set(manifests))
        stale = [name for name in sizes if name.startswith("checkpoints/step-") and not name.startswith(to_come)]
        stale = [name for name in stale if name not in wanted]
        remote.remove(stale)
        for name in stale:
            del sizes[name]

    def _upload(self, remote: Remote, path: Path) -> None:
        with path.open("rb") as file:
            remote.upload(file, self._name(path), self._note_progress)

    def _upload_record(self, remote: Remote, record: RunRecord) -> None:
        remote.upload(io.BytesIO(record.model_dump_json(indent=2).encode()), "run.json", self._note_progress)

    def _name(self, path: Path) -> str:
        return path.relative_to(self._folder.path).as_posix()

    def _note_progress(self, name: str, sent_bytes: int) -> None:
        """Sending the same bytes again is none, or a full remote would keep us waiting for ever."""
        if sent_bytes > self._furthest_bytes.get(name, 0):
            self._furthest_bytes[name], self._last_progress_time = sent_bytes, time.monotonic()


class _Pruned(Exception):
    pass
