#!/usr/bin/env bash
# sbatch launch/train.sbatch CONFIG RUN_FOLDER [key=value ...]
# Submit it from an activated environment. sbatch's own options replace the lines below.
#SBATCH --job-name=moediff
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=8
#SBATCH --gpus-per-node=8
#SBATCH --cpus-per-task=8
#SBATCH --time=24:00:00
#SBATCH --signal=USR1@600
#SBATCH --requeue
#SBATCH --open-mode=append
set -euo pipefail

usage="usage: sbatch train.sbatch CONFIG RUN_FOLDER [key=value ...]"
config=${1:?$usage}
run=${2:?$usage}
shift 2

hosts=$(scontrol show hostnames "$SLURM_JOB_NODELIST")
export MASTER_ADDR=${hosts%%$'\n'*}
export MASTER_PORT=${MASTER_PORT:-$((20000 + SLURM_JOB_ID % 10000))}

# Each task is a rank, with no launcher between it and Slurm's signal ten minutes before the end.
# Slurm 22.05 to 23.11.0 does not pass --cpus-per-task on to srun, which would leave a rank one CPU.
srun --kill-on-bad-exit --cpus-per-task="${SLURM_CPUS_PER_TASK:-1}" bash -c '
  export RANK=$SLURM_PROCID LOCAL_RANK=$SLURM_LOCALID WORLD_SIZE=$SLURM_NTASKS
  export OMP_NUM_THREADS=${OMP_NUM_THREADS:-${SLURM_CPUS_PER_TASK:-1}}
  exec moediff train "$@"' rank --config "$config" "$@" "output_dir=$run"

# A failed run has already ended this script. A run that finished or found a STOP file is not requeued.
if [ "$(cat "$run/status")" = interrupted ]; then
  scontrol requeue "$SLURM_JOB_ID"
fi
