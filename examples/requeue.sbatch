#!/bin/bash
# Training that saves and goes back into the queue when it is preempted or its time is nearly up:
#   export CKPT_LOCAL=/local/ckpt CKPT_SHARED=/lustre/proj/ckpt
#   sbatch examples/requeue.sbatch examples/fsdp2_torchrun.py examples/fsdp2_torchrun.yaml
# The policy needs `save: {on_signal: SIGTERM, grace: 25s}`, since torchrun kills the ranks 30 s after the
# signal. For a longer grace, also raise torchrun's --shutdown-timeout and the seconds of --signal.
#SBATCH --job-name=train
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=1
#SBATCH --gpus-per-node=8
#SBATCH --exclusive
#SBATCH --time=04:00:00
#SBATCH --requeue
#SBATCH --open-mode=append
# Without "B:" this goes to the tasks of srun, as the notice of a preemption does. This shell could not pass
# it on by signalling srun, which answers SIGTERM by killing its tasks outright.
#SBATCH --signal=TERM@120

INTERRUPTED=75

# torchrun's status is 1 both after a signal and after a failure, so each task tells the two apart itself.
run_node() {
    local interrupted=$1 signalled=
    shift
    torchrun "$@" &
    local agent=$!
    trap 'signalled=yes; kill -TERM "$agent"' TERM
    wait "$agent"
    local status=$?
    [[ $signalled ]] || return "$status"
    trap '' TERM
    wait "$agent" || return "$interrupted"
}

# If this shell gets SIGTERM too, Slurm is ending the job: it requeues a preempted one by itself, and a
# cancelled one must stay so. Bash runs the trap once srun has ended, which leaves the ranks time to save.
trap 'exit 143' TERM

# A new store for each of torchrun's restarts. In the old one, ranks could find the addresses of dead ones.
export TORCH_DISABLE_SHARE_RDZV_TCP_STORE=1

head_node=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | head -n 1)
srun bash -c "$(declare -f run_node)"'; run_node "$@"' run_node "$INTERRUPTED" \
    --nnodes="$SLURM_JOB_NUM_NODES" --nproc-per-node="${RANKS_PER_NODE:-gpu}" --max-restarts=3 \
    --rdzv-backend=c10d --rdzv-endpoint="$head_node:${RENDEZVOUS_PORT:-29400}" --rdzv-id="$SLURM_JOB_ID" "$@"
status=$?

if ((status == INTERRUPTED)); then
    scontrol requeue "$SLURM_JOB_ID"
else
    exit "$status"
fi
