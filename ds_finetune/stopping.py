"""The things that ask a process to stop: signals, and the death of whoever started it."""

import os
import signal
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import psutil

STOP_SIGNALS = (signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGUSR1)
LAUNCHER_DIED = "the death of its launcher"
SUPERVISOR_VARIABLE = "DS_FINETUNE_SUPERVISOR_PID"


class StopRequest:
    """Until `is_deferred` is set, a signal interrupts at once. After that, only a second Ctrl-C does."""

    def __init__(self, launchers: Sequence[psutil.Process | None] = ()) -> None:
        self.is_deferred = False
        self.signals: list[signal.Signals] = []
        self._launchers = launchers

    @property
    def reason(self) -> str | None:
        if self.signals:
            return self.signals[0].name
        return None if all(map(is_alive, self._launchers)) else LAUNCHER_DIED

    @contextmanager
    def listening(self, *, even_if_ignored: bool = False) -> Iterator["StopRequest"]:
        # Under nohup SIGHUP is ignored, and must stay so.
        numbers = [
            n for n in STOP_SIGNALS if even_if_ignored or n != signal.SIGHUP or signal.getsignal(n) != signal.SIG_IGN
        ]
        is_main_thread = threading.current_thread() is threading.main_thread()
        earlier = {number: signal.signal(number, self._on_signal) for number in numbers if is_main_thread}
        try:
            yield self
        finally:
            for number, handler in earlier.items():
                signal.signal(number, handler)

    def _on_signal(self, number: int, _: object) -> None:
        self.signals.append(signal.Signals(number))
        if number == signal.SIGHUP:
            _leave_terminal()
        if not self.is_deferred or self.signals.count(signal.SIGINT) > 1:
            raise KeyboardInterrupt


def own_launchers() -> list[psutil.Process | None]:
    """Of a rank. None stands for one that has died already."""
    parents = psutil.Process().parents()
    if supervisor_pid := os.environ.get(SUPERVISOR_VARIABLE):
        return [*parents[:1], next((parent for parent in parents if parent.pid == int(supervisor_pid)), None)]
    # `deepspeed` starts a second launcher, and passes no signal on to it.
    commands = [parent.as_dict(["cmdline"])["cmdline"] or [] for parent in parents[:1]]
    return [*parents[: 2 if any("deepspeed.launcher.launch" in command for command in commands) else 1]]


def deaf_to_stop_signals(command: list[str]) -> list[str]:
    """For a helper that must outlast the save, although a scheduler signals all of a job's processes."""
    names = " ".join(number.name.removeprefix("SIG") for number in STOP_SIGNALS)
    return ["/bin/sh", "-c", f"trap '' {names}; exec \"$@\"", "sh", *command]


def is_alive(process: psutil.Process | None) -> bool:
    try:
        return process is not None and process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.Error:
        return False


def _leave_terminal() -> None:
    """A terminal that has hung up fails every write."""
    for descriptor in (1, 2):
        try:
            os.write(descriptor, b"")
        except OSError:
            os.dup2(os.open(os.devnull, os.O_WRONLY), descriptor)
