#!/bin/bash
# A training job that saves and is requeued when it is preempted or close to its time limit:
#   export CKPT_LOCAL=/local/ckpt CKPT_SHARED=/lustre/proj/ckpt
#   sbatch examples/requeue.sbatch examples/fsdp2_torchrun.py examples/fsdp2_torchrun.yaml
# The policy needs `save: {on_signal: SIGTERM}`. torchrun kills the ranks 30 s after the signal, so for a longer
# `grace`, also raise torchrun's --shutdown-timeout and the seconds of --signal.
#SBATCH --job-name=train
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=1
#SBATCH --gpus-per-node=8
#SBATCH --exclusive
#SBATCH --mem=0
#SBATCH --time=04:00:00
#SBATCH --requeue
#SBATCH --open-mode=append
# Without "B:", Slurm sends this signal to srun's tasks, as it does on a preemption. This shell could not
# forward the signal through srun, because srun kills its tasks at once when it receives SIGTERM.
#SBATCH --signal=TERM@120

# srun exits with the highest status of its tasks.
export INTERRUPTED=75 SAVED=76

# torchrun's status is 1 after a signal, whether or not the ranks saved, and also after a failure. So each task
# reads a file instead: rank 0 writes the outcome and the step into it when it closes its Checkpointer.
run_node() {
    local signalled= outcome= step=
    TIERCTL_OUTCOME_FILE=$(mktemp) || return
    export TIERCTL_OUTCOME_FILE
    trap 'rm -f "$TIERCTL_OUTCOME_FILE"' EXIT
    torchrun "$@" &
    local agent=$!
    trap 'signalled=yes; kill -TERM "$agent"' TERM
    wait "$agent"
    local status=$?
    [[ $signalled ]] || return "$status"
    trap '' TERM
    wait "$agent" && return
    read -r outcome step <"$TIERCTL_OUTCOME_FILE"
    [[ $outcome == preempted || $outcome == finished ]] || return "$INTERRUPTED"
    echo "step $step is saved" >&2
    return "$SAVED"
}

# If this shell gets SIGTERM too, Slurm is ending the job: it requeues a preempted job by itself, and a
# cancelled job must not be requeued. Bash runs the trap only after srun ends, so the ranks have time to save.
trap 'exit 143' TERM

# Use a new store for each torchrun restart. The old store still holds the addresses of the dead ranks.
export TORCH_DISABLE_SHARE_RDZV_TCP_STORE=1

head_node=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | head -n 1)
srun bash -c "$(declare -f run_node)"'; run_node "$@"' run_node \
    --nnodes="$SLURM_JOB_NUM_NODES" --nproc-per-node="${RANKS_PER_NODE:-gpu}" --max-restarts=3 \
    --rdzv-backend=c10d --rdzv-endpoint="$head_node:${RENDEZVOUS_PORT:-29400}" --rdzv-id="$SLURM_JOB_ID" "$@"
status=$?

if ((status == SAVED)); then
    scontrol requeue "$SLURM_JOB_ID"
elif ((status == INTERRUPTED)); then
    echo "no save was confirmed after the signal; the job will resume from the newest checkpoint that it finds" >&2
    scontrol requeue "$SLURM_JOB_ID"
    exit "$INTERRUPTED"
else
    exit "$status"
fi
