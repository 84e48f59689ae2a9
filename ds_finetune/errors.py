"""Errors that users see, with their exit codes."""

import difflib
from collections.abc import Iterable, Iterator
from contextlib import contextmanager


class FinetuneError(Exception):
    """One or more messages. Each gives its cause on the first line and the next step below it."""

    exit_code = 1

    def __init__(self, *messages: str) -> None:
        super().__init__(*messages)
        self.messages = messages

    def __str__(self) -> str:
        return "\n".join("error: " + message.replace("\n", "\n  ") for message in self.messages)


class InputError(FinetuneError):
    """Bad settings or data, found before the model loads."""

    exit_code = 2


class DoesNotFitError(FinetuneError):
    """No plan fits the GPUs, the host or the disk."""

    exit_code = 3


class TrainingError(FinetuneError):
    """The run started and failed."""


class StoppedError(FinetuneError):
    """The run was stopped, and can be resumed."""

    exit_code = 75

    def __str__(self) -> str:
        return "\n".join(self.messages)


class Faults:
    """Gathers the faults of independent checks, so that the user can fix them all in one go."""

    def __init__(self) -> None:
        self.messages: list[str] = []

    def add(self, message: str) -> None:
        if message not in self.messages:
            self.messages.append(message)

    @contextmanager
    def collecting(self) -> Iterator[None]:
        try:
            yield
        except InputError as error:
            for message in error.messages:
                self.add(message)

    def raise_if_any(self) -> None:
        if self.messages:
            raise InputError(*self.messages)


def did_you_mean(word: str, choices: Iterable[str], *, otherwise: str) -> str:
    matches = difflib.get_close_matches(word, list(choices), n=1, cutoff=0.75)
    return f"Did you mean {matches[0]}?" if matches else otherwise
