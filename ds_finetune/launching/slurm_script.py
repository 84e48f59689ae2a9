"""The sbatch script. Users keep such scripts, so it calls nothing of ours that is not public."""

import re
from dataclasses import dataclass
from pathlib import Path

from ds_finetune.launching.slurm_request import Resources
from ds_finetune.planning.hardware import CORES_PER_DESCRIBED_GPU
from ds_finetune.planning.plan import Plan
from ds_finetune.runs.verdict import shell_word

_SRUN = 'srun --cpus-per-task="$SLURM_CPUS_PER_TASK" --export=ALL'
_ONE_NODE = f'{_SRUN} "$python" -P -m ds_finetune train "${{flags[@]}}" &'
_SEVERAL_NODES = r"""# One torchrun a node. On a signal it would kill its ranks in their save, and it reads $$ as $.
{srun} --kill-on-bad-exit=1 \
  bash -c 'trap "" TERM USR1; PET_NODE_RANK=$SLURM_NODEID exec "$@"' launcher \
  "$python" -m torch.distributed.run --signals-to-handle=SIGQUIT \
  --nnodes="$SLURM_NNODES" --nproc-per-node={num_ranks} \
  --master-addr="$(hostname)" --master-port=$((20000 + SLURM_JOB_ID % 10000)) \
  -m ds_finetune.rank "${{flags[@]//\$/\$\$}}" &"""
_BEFORE_LAUNCH = """\
state() { "$python" -I -c 'import json, sys; print(json.load(sys.stdin)["state"])' <"$run/run.json"; }
checkpoints() { (cd "$run/checkpoints" && echo step-*) 2>/dev/null; }
at_the_start=$(checkpoints)

# USR1 is the warning before the time limit. TERM is the limit itself, a pre-emption or scancel.
save_and_stop() {
  while kill -0 "${step:-}" 2>/dev/null; do  # the run may be yet to begin
    [[ $(state 2>/dev/null) == running ]] && "$python" -P -m ds_finetune stop --no-wait -- "$run" >/dev/null && return
    sleep 1
  done
}
trap 'is_warned=yes; save_and_stop' USR1
trap save_and_stop TERM
"""
_AFTER_LAUNCH = """\
step=$!
while wait "$step"; code=$?; kill -0 "$step" 2>/dev/null; do :; done  # a signal ends a wait early

case $(state 2>/dev/null) in
  done) exit "$code" ;;
  failed) exit 1 ;;
esac
job=$(scontrol show job "$SLURM_JOB_ID")
if [[ $job =~ PreemptTime=[0-9] || $job == *JobState=PREEMPTED* ]]; then
  scontrol requeue "$SLURM_JOB_ID"
elif [[ $job == *Reason=TimeLimit* || ( -n ${is_warned:-} && $job == *JobState=RUNNING* ) ]]; then
  if [[ $(checkpoints) == "$at_the_start" ]]; then
    echo "This job saved nothing, so it is not requeued. Give it more --time." >&2
    exit 1
  fi
  scontrol requeue "$SLURM_JOB_ID"
fi
exit "$code"
"""


@dataclass(frozen=True, kw_only=True)
class JobScript:
    plan: Plan
    resources: Resources
    flags: list[str]  # shell words, without --output-dir
    run_folder: Path
    working_folder: Path
    python: Path
    sbatch_options: list[str]
    setup_lines: list[str]

    def __str__(self) -> str:
        launch = _ONE_NODE
        if self.plan.num_nodes > 1:
            launch = _SEVERAL_NODES.format(srun=_SRUN, num_ranks=self.plan.ranks_per_node)
        lines = [
            "#!/bin/bash",
            "# Made by `ds-finetune slurm`. It saves before the time limit, requeues itself, and goes on from there.",
            *(f"#SBATCH {option}" for option in self._options()),
            "",
            "export HF_HUB_OFFLINE=1 PYTHONSAFEPATH=1  # the model has been fetched",
            *self.setup_lines,
            *["set +e  # the rest must go on after a signal"] * bool(self.setup_lines),
            f"cd {shell_word(self.working_folder)} || exit",
            f"python={shell_word(self.python)}",
            f"run={shell_word(self.run_folder)}",
            "flags=(",
            *(f"  {flag}" for flag in [*self.flags, '--output-dir "$run"']),
            ")",
            "",
        ]
        return "\n".join([*lines, _BEFORE_LAUNCH, launch, _AFTER_LAUNCH])

    def _options(self) -> list[str]:
        """Of two for the same thing, Slurm takes the later."""
        plan, resources = self.plan, self.resources
        hours, minutes = divmod(resources.minutes, 60)
        given = [re.sub(r"""^(--[\w-]+)=([^"']*[ #][^"']*)$""", r'\1="\2"', each) for each in self.sbatch_options]
        name = re.sub(r"[^A-Za-z0-9_.-]+", "_", self.run_folder.name)
        return [
            f"--job-name={name}",
            f"--nodes={plan.num_nodes}",
            "--ntasks-per-node=1",
            *[f"--gres=gpu:{plan.ranks_per_node}"] * (plan.device == "cuda"),
            f"--cpus-per-task={CORES_PER_DESCRIBED_GPU * plan.ranks_per_node}",
            *[f"--mem={resources.memory_mib}M"] * (not any(each.startswith("--mem-per") for each in given)),
            f"--time={hours}:{minutes:02}:00",
            f"--signal=B:USR1@{resources.warning_seconds}",
            "--requeue",
            "--open-mode=append",
            *given,
        ]
