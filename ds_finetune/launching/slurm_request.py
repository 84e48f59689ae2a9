"""What a run asks of Slurm: nodes, memory, time, and a warning early enough to save."""

import math
import re
import subprocess
from dataclasses import dataclass
from typing import Self

from ds_finetune.errors import InputError
from ds_finetune.launching.leading import BRIEF_PATIENCE_SECONDS
from ds_finetune.launching.tracking import TRACKER_PATIENCE_SECONDS
from ds_finetune.planning.timing import TIME_RANGE
from ds_finetune.runs.record import RunRecord
from ds_finetune.units import GIB, MIB

# The job plans again on the cards that it gets, and Slurm kills at the limit where the kernel would only swap.
MEMORY_HEADROOM = 1.15
SPARE_MEMORY_BYTES = GIB
SHARED_DISK_BYTES_PER_SECOND = 100e6  # a busy file server
STARTUP_SECONDS = 300  # importing torch from it
EXIT_SECONDS = 60
HELD_OUT_ROW_SHARE = 1 / 3  # of a trained row's time
UNKNOWN_LIMIT_MINUTES = 24 * 60
_TIME = re.compile(r"(?:(\d+)-)?(\d+)(?::(\d+))?(?::(\d+))?")


@dataclass(frozen=True, kw_only=True)
class Resources:
    memory_mib: int  # of each node
    minutes: int
    warning_seconds: int
    needed_minutes: int  # for the whole run, if it is as slow as we think possible
    least_minutes: int  # in which a job gets anything done

    @classmethod
    def of(cls, record: RunRecord, first_step: int, given_minutes: int | None, most_minutes: int | None) -> Self:
        estimate, settings, schedule = record.estimate, record.settings, record.schedule
        update_seconds = TIME_RANGE[1] * estimate.seconds
        evaluation_seconds = update_seconds * HELD_OUT_ROW_SHARE * record.data.held_out.num_rows
        evaluation_seconds /= settings.global_batch_size
        save_seconds = estimate.disk.checkpoint_bytes / SHARED_DISK_BYTES_PER_SECOND
        # The warning may come just as an update begins that is followed by an evaluation. Then comes one save.
        warning_seconds = update_seconds + evaluation_seconds + save_seconds + EXIT_SECONDS
        if settings.remote:
            warning_seconds += save_seconds + BRIEF_PATIENCE_SECONDS
        warning_seconds += len(settings.track) * TRACKER_PATIENCE_SECONDS

        num_steps = schedule.num_steps - first_step
        num_evaluations = 2 + num_steps // schedule.eval_every
        seconds = num_steps * update_seconds + num_evaluations * evaluation_seconds
        num_saves = num_evaluations + (num_steps // settings.save_every if settings.save_every else 0)
        num_saves += int(seconds / (60 * settings.save_minutes)) if settings.save_minutes else 0
        # A resume reads its checkpoint twice. Slurm may send the warning a minute early.
        overhead_seconds = 2 * save_seconds + warning_seconds + 60
        needed_minutes = math.ceil((STARTUP_SECONDS + overhead_seconds + seconds + num_saves * save_seconds) / 60)

        memory_bytes = int(MEMORY_HEADROOM * estimate.host.required_bytes) + SPARE_MEMORY_BYTES
        return cls(
            memory_mib=min(memory_bytes, settings.host_memory or memory_bytes) // MIB,
            minutes=given_minutes or min(needed_minutes, most_minutes or UNKNOWN_LIMIT_MINUTES),
            warning_seconds=min(math.ceil(warning_seconds), 65535),  # the most that Slurm takes
            needed_minutes=needed_minutes,
            least_minutes=math.ceil((overhead_seconds + update_seconds) / 60),
        )


def parse_minutes(text: str) -> int | None:
    """Of Slurm's forms: M, M:S, H:M:S, D-H, D-H:M and D-H:M:S. None if it is none of them."""
    if not (match := _TIME.fullmatch(text)):
        return None
    days, *rest = (int(part or 0) for part in match.groups())
    hours, minutes, seconds = rest if match[1] or match[4] else (0, *rest[:2])
    return 60 * (24 * days + hours) + minutes + math.ceil(seconds / 60)


def partition_minutes(partition: str | None) -> int | None:
    """The partition's time limit, or the default one's. None if there is none, or no Slurm here to ask."""
    try:
        listing = subprocess.run(["sinfo", "--noheader", "--format=%P %l"], capture_output=True, text=True, timeout=10)
    except (OSError, subprocess.TimeoutExpired):
        return None
    limits = [
        parse_minutes(limit)
        for name, _, limit in (line.partition(" ") for line in listing.stdout.splitlines())
        if (name.rstrip("*") in partition.split(",") if partition else name.endswith("*"))
    ]
    return min(filter(None, limits), default=None)


def submit(script: str) -> str:
    """Returns the job's id."""
    try:
        answer = subprocess.run(
            ["sbatch", "--parsable"], input=script, capture_output=True, text=True, errors="surrogateescape"
        )
    except FileNotFoundError:
        raise InputError("There is no sbatch here.\nRun this on the cluster, or leave --submit out.") from None
    if answer.returncode:
        raise InputError(
            f"Slurm refused the job: {answer.stderr.strip()}\n"
            "Check --partition, --account and --time. --host-memory and --sbatch change what is asked for."
        )
    return answer.stdout.strip().partition(";")[0]
