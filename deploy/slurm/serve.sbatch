#!/bin/bash
# Serves one model on all the job's nodes: tensor parallel within a node, and a pipeline from node to node.
#
#   BATON_API_KEY=... sbatch --nodes 2 deploy/slurm/serve.sbatch MODEL --host 0.0.0.0 [more flags]
#
# `baton` must be on the PATH of every node, and they should share HF_HOME. The first node answers, on port 8000.
#
#SBATCH --job-name=baton
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=1
#SBATCH --gpus-per-node=8
#SBATCH --exclusive
#SBATCH --mem=0
#SBATCH --signal=TERM@60
set -euo pipefail

nodes=$(scontrol show hostnames "$SLURM_JOB_NODELIST")
first=${nodes%%$'\n'*}
export BATON_NNODES=$SLURM_JOB_NUM_NODES
export BATON_TENSOR_PARALLEL_SIZE=${BATON_TENSOR_PARALLEL_SIZE:-$SLURM_GPUS_ON_NODE}
export BATON_PIPELINE_PARALLEL_SIZE=${BATON_PIPELINE_PARALLEL_SIZE:-$SLURM_JOB_NUM_NODES}
export BATON_MASTER_ADDR=${BATON_MASTER_ADDR:-$first}
export BATON_CLUSTER_KEY=${BATON_CLUSTER_KEY:-$(od -An -N32 -tx1 /dev/urandom | tr -d ' \n')}
# SQLite needs a local disk, and a cluster's home folders are usually shared.
export BATON_RESPONSE_STORE=${BATON_RESPONSE_STORE:-off}
echo "Baton will answer on $first"

# Each node's `baton serve` restarts its own ranks. One that gives up ends the job.
# shellcheck disable=SC2016  # SLURM_NODEID is each node's own.
exec srun --kill-on-bad-exit bash -c 'exec baton serve "$@" --node-rank "$SLURM_NODEID"' baton "$@"
