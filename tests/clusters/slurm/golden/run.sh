#!/usr/bin/env bash
# Stage training of llama-7b-finetune-abcde. Runs once on each node, the same on every cluster.
# Quoted text is meant literally: shellcheck's hints about it do not apply.
# shellcheck disable=SC1003,SC1112,SC2016,SC2088,SC2089,SC2090
set -eo pipefail

# The back end sets these; the defaults let you run this file by hand on one node.
export NNODES=${NNODES:-1} NODE_RANK=${NODE_RANK:-0}
export MASTER_ADDR=${MASTER_ADDR:-127.0.0.1} MASTER_PORT=${MASTER_PORT:-29500}

LAUNCHER_STAGE_DIR=$(cd -- "$(dirname -- "${BASH_SOURCE[0]}")" && pwd)
export LAUNCHER_STAGE_DIR LAUNCHER_RUN_DIR=${LAUNCHER_STAGE_DIR%/*}
export LAUNCHER_OUTPUT_DIR=$LAUNCHER_STAGE_DIR/output
export LAUNCHER_CHECKPOINT_DIR=$LAUNCHER_STAGE_DIR/checkpoints
export LAUNCHER_METRICS_FILE=$LAUNCHER_STAGE_DIR/metrics.jsonl
mkdir -p "$LAUNCHER_OUTPUT_DIR"
cd "$LAUNCHER_STAGE_DIR"
export PATH=/opt/venv/bin:$PATH

# For p4d.24xlarge, unless the node has a value already.
[[ ! -d /sys/module/efa || ! -d /dev/infiniband ]] || export FI_PROVIDER=${FI_PROVIDER:-efa}
export FI_EFA_FORK_SAFE=${FI_EFA_FORK_SAFE:-1}
export NCCL_DEBUG=${NCCL_DEBUG:-WARN}
! grep -qs Amazon /sys/class/dmi/id/sys_vendor || grep -qs ^NCCL_SOCKET_IFNAME {/etc/,~/.}nccl.conf "${NCCL_CONF_FILE-}" ||
    export NCCL_SOCKET_IFNAME=${NCCL_SOCKET_IFNAME:-'^docker,lo,veth'}

export PYTHONPATH=$LAUNCHER_RUN_DIR/runtime.zip${PYTHONPATH:+:$PYTHONPATH}
/opt/venv/bin/python -m launcher.agent.packages pydantic pyyaml torch transformers accelerate pyarrow datasets
# A warning may reach every process. Only those that listen for it are to notice.
trap : TERM
trap '' USR1
torchrun() { /opt/venv/bin/python -m launcher.workloads.loopback torch.distributed.run "$@"; }
torchrun \
    --nnodes "$NNODES" \
    --node-rank "$NODE_RANK" \
    --master-addr "$MASTER_ADDR" \
    --master-port "$MASTER_PORT" \
    --nproc-per-node 8 \
    --module \
    -- launcher.workloads.training
