#!/bin/bash
# Made by `ds-finetune slurm`. It saves before the time limit, requeues itself, and goes on from there.
#SBATCH --job-name=talks
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=1
#SBATCH --gres=gpu:4
#SBATCH --cpus-per-task=16
#SBATCH --mem=11506M
#SBATCH --time=0:13:00
#SBATCH --signal=B:USR1@78
#SBATCH --requeue
#SBATCH --open-mode=append
#SBATCH --partition=gpu
#SBATCH --account=my-lab

export HF_HUB_OFFLINE=1 PYTHONSAFEPATH=1  # the model has been fetched
module load cuda
set +e  # the rest must go on after a signal
cd /shared/project || exit
python=/shared/ds-finetune/.venv/bin/python
run=/shared/project/runs/talks
flags=(
  --model gpt2
  --train-file talks.txt
  --global-batch-size 512
  --epochs 50.0
  --gpus 4
  --output-dir "$run"
)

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

# One torchrun a node. On a signal it would kill its ranks in their save, and it reads $$ as $.
srun --cpus-per-task="$SLURM_CPUS_PER_TASK" --export=ALL --kill-on-bad-exit=1 \
  bash -c 'trap "" TERM USR1; PET_NODE_RANK=$SLURM_NODEID exec "$@"' launcher \
  "$python" -m torch.distributed.run --signals-to-handle=SIGQUIT \
  --nnodes="$SLURM_NNODES" --nproc-per-node=4 \
  --master-addr="$(hostname)" --master-port=$((20000 + SLURM_JOB_ID % 10000)) \
  -m ds_finetune.rank "${flags[@]//\$/\$\$}" &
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
