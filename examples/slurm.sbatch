#!/usr/bin/env bash
# sbatch examples/slurm.sbatch recipe.yaml run.output=/shared/runs/demo
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=1
#SBATCH --gpus-per-node=8
#SBATCH --exclusive
#SBATCH --time=24:00:00
#SBATCH --requeue
set -euo pipefail

# One torchrun on each node, which starts a rank for each GPU. A job that is requeued goes on from its last checkpoint.
export MASTER_ADDR MASTER_PORT=${MASTER_PORT:-29500} RANKS_PER_NODE=${SLURM_GPUS_ON_NODE:?}
MASTER_ADDR=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | sed -n 1p)
srun bash -c 'exec torchrun --nnodes "$SLURM_JOB_NUM_NODES" --node-rank "$SLURM_NODEID" --nproc-per-node "$RANKS_PER_NODE" \
  --master-addr "$MASTER_ADDR" --master-port "$MASTER_PORT" -m steadyrl train "$@" --resume' steadyrl "$@"
