#!/usr/bin/env bash
# Stage training of llama-7b-finetune-abcde. ../submit.sh submits it in its turn.
#SBATCH --job-name=llama-7b-finetune-abcde-training
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=1
#SBATCH --gpus-per-node=8
#SBATCH --exclusive
#SBATCH --mem=0
#SBATCH --time=2-00:00:00
#SBATCH --chdir=/results/llama-7b-finetune-abcde/training
#SBATCH --output=/results/llama-7b-finetune-abcde/training/logs/node-0.log
#SBATCH --open-mode=append
#SBATCH --export=ALL
# Quoted text is meant literally: shellcheck's hints about it do not apply.
# shellcheck disable=SC1003,SC1112,SC2016,SC2088,SC2089,SC2090
set -eo pipefail

# Prints the first port from $1 upwards on which nothing listens here.
free_port() {
    local port=$1
    while (: <"/dev/tcp/127.0.0.1/$port") 2>/dev/null; do port=$((port + 1)); done
    echo "$port"
}

# The nodes meet at the first one. Slurm's name for it need not resolve, so ask for its address.
mapfile -t nodes < <(scontrol show hostnames "$SLURM_JOB_NODELIST")
MASTER_ADDR=$(scontrol show node "${nodes[0]}" | sed -n 's/.*NodeAddr=\([^ ]*\).*/\1/p')
MASTER_PORT=$(free_port $((20000 + SLURM_JOB_ID % 1000 * 10)))
export NNODES=$SLURM_JOB_NUM_NODES MASTER_ADDR MASTER_PORT
export LAUNCHER_GROUP=$SLURM_JOB_ID.${SLURM_RESTART_COUNT:-0} LAUNCHER_ECHO_LOG=0

# The agent checks the inputs, runs run.sh, keeps the log and records the outcome.
on_node() {
    export NODE_RANK=$SLURM_NODEID
    exec /opt/venv/bin/python /results/llama-7b-finetune-abcde/runtime.zip /results/llama-7b-finetune-abcde/training
}

srun --kill-on-bad-exit=1 --export=ALL \
    bash -c "$(declare -f on_node); on_node"
