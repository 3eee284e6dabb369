#!/bin/bash
# Train on a catalogue and classify observed maps, under SLURM:
#
#     sbatch scripts/slurm_job.sh CATALOG.csv RESULTS MAP.fits...
#
# Submit it from an environment that has skyscat and the cluster's MPI, without the mpich extra.
# If the job runs out of time, submit it again, on any number of nodes: it resumes.
#
#SBATCH --job-name=skyscat
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=16
#SBATCH --cpus-per-task=2
#SBATCH --time=01:00:00
#SBATCH --requeue
set -euo pipefail

if (($# < 3)); then
    echo "usage: sbatch slurm_job.sh CATALOG.csv RESULTS MAP.fits..." >&2
    exit 2
fi
catalog=$1 results=$2
shift 2
mkdir -p "$results"

# Add your cluster's --mpi=pmix or --mpi=pmi2 if it needs one. Without it, the tasks then refuse,
# instead of each doing the whole job.
export SKYSCAT_MPI=1

# By default srun lets the other tasks wait for one that has ended, until the time limit.
launch=(srun --cpus-per-task="${SLURM_CPUS_PER_TASK:-1}" --kill-on-bad-exit=1 --wait=30)

"${launch[@]}" skyscat train "$catalog" -o "$results/model.nc" --overwrite --work "$results/work" \
    --cells 2 --galactic-cut 15 --report "$results/training.html"
"${launch[@]}" skyscat classify "$results/model.nc" "$@" -o "$results/classes.fits" --overwrite \
    --work "$results/work" --report "$results/classes.html"
