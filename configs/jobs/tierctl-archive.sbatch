#!/bin/bash
# The nightly job on Slurm. Submit it once, and it queues itself again for every night:
#   sbatch tierctl-archive.sbatch /shared/policies/*.yaml
# To end the series: scancel --name tierctl-archive
#SBATCH --job-name=tierctl-archive
#SBATCH --nodes=4
#SBATCH --ntasks-per-node=1
#SBATCH --cpus-per-task=8
#SBATCH --mem=8G
#SBATCH --time=12:00:00
#SBATCH --output=tierctl-archive-%j.log
#SBATCH --mail-type=FAIL

# The next night's job is queued first, so that a failure or the time limit does not end the series.
sbatch --begin="$(date --date=tomorrow +%F)T02:30" "$0" "$@"
queued=$?
# The tasks divide the files of each copy. One that fails must not stop the others.
srun --kill-on-bad-exit=0 tierctl archive "$@"
# This command finishes the work of any failed task, so its exit status counts and srun's does not.
tierctl archive --task 0/1 "$@" && exit "$queued"
