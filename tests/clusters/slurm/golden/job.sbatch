#!/usr/bin/env bash
# Stage training of llama-7b-finetune-abcde. ../submit.sh submits it in its turn.
#SBATCH --job-name=llama-7b-finetune-abcde-training
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=1
#SBATCH --gpus-per-node=8
#SBATCH --exclusive
#SBATCH --mem=0
#SBATCH --time=2-00:00:00
#SBATCH --signal=B:USR1@300
#SBATCH --requeue
#SBATCH --chdir=/results/llama-7b-finetune-abcde/training
#SBATCH --output=/results/llama-7b-finetune-abcde/training/logs/node-0.log
#SBATCH --open-mode=append
#SBATCH --export=ALL
# Quoted text is meant literally: shellcheck's hints about it do not apply.
# shellcheck disable=SC1003,SC1112,SC2016,SC2088,SC2089,SC2090
# shellcheck disable=SC2317,SC2329 # traps and srun call these functions
set -eo pipefail

# In an array, the plain id may stand for all its tasks.
job=${SLURM_ARRAY_JOB_ID:+${SLURM_ARRAY_JOB_ID}_$SLURM_ARRAY_TASK_ID}
: "${job:=$SLURM_JOB_ID}"
about() { SLURM_TIME_FORMAT=%s squeue --noheader "--jobs=$job" "--Format=$1:40" | tr -d ' '; }

# Slurm's warnings go to the agent through a file: a signal to srun would not pass every container runtime.
folder=/results/llama-7b-finetune-abcde/training
export LAUNCHER_GROUP=$SLURM_JOB_ID.${SLURM_RESTART_COUNT:-0} LAUNCHER_GRACE_SECONDS=300
export LAUNCHER_NOTICES_FILE=$folder/notices LAUNCHER_GO_ON_FILE=$folder/.go-on-$LAUNCHER_GROUP
LAUNCHER_HELD_SINCE=$(date +%s)
export LAUNCHER_FAULTY_NODE_FILE=$folder/.faulty-$LAUNCHER_GROUP LAUNCHER_HELD_SINCE
notice() { echo "$LAUNCHER_GROUP $*" >>"$LAUNCHER_NOTICES_FILE" || true; }
trap 'notice warned "$(about EndTime)"' USR1
trap '[[ $(sinfo --noheader --dead "--nodes=$SLURM_JOB_NODELIST" --format=%N) ]] || notice ended "$(about Reason)"' TERM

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
export NNODES=$SLURM_JOB_NUM_NODES MASTER_ADDR MASTER_PORT LAUNCHER_ECHO_LOG=0

# The agent checks the inputs, runs run.sh, keeps the log and records the outcome.
on_node() {
    export NODE_RANK=$SLURM_NODEID
    # A node that HyperPod has put in may have become the first.
    if [[ ${FIRST_NODE-} && $SLURM_STEP_NODELIST =~ ^([^[,]*)(\[([0-9]+))? ]]; then
        [[ ${BASH_REMATCH[1]}${BASH_REMATCH[3]} == "$FIRST_NODE" ]] || MASTER_ADDR=${BASH_REMATCH[1]}${BASH_REMATCH[3]}
    fi
    exec /opt/venv/bin/python /results/llama-7b-finetune-abcde/runtime.zip /results/llama-7b-finetune-abcde/training
}

# `status` trusts this sign of life where Slurm does not list the job.
while touch "$folder/alive" && kill -0 $$; do sleep 5; done >/dev/null 2>&1 &
pulse=$!

# The one task starts all of a node's ranks, which a site's binding would put on that task's cores.
[[ ! $(scontrol show config) =~ task/(affinity|cgroup) ]] || export SLURM_CPU_BIND=none
# HyperPod's Slurm replaces a faulty node, and starts the step again.
if [[ $(srun --help) == *--auto-resume* ]]; then
    srun() { command srun --auto-resume=1 "$@"; }
    export FIRST_NODE=${nodes[0]}
fi

# In the background, or the traps would wait for it. Each of them cuts `wait` short.
set +e
srun --kill-on-bad-exit=1 --export=ALL \
    bash -c "$(declare -f on_node); on_node" &
while kill -0 $! 2>/dev/null; do wait $!; done
wait $!
status=$?
kill "$pulse" 2>/dev/null
wait "$pulse"
rm -f "$folder/alive"

# ask COMMAND...: leaves what it prints in $answer, and rides out a controller that is briefly away.
away='Unable to contact slurm controller|Socket timed out|Zero Bytes were|Transport endpoint'
ask() {
    local pause
    for pause in 1 2 4 8 15 0; do
        answer=$("$@" 2>&1) && return
        [[ $answer =~ $away && $pause != 0 ]] || return 1
        sleep "$pause"
    done
}

# The agent says whether work is left that a new job would carry on. A job that Slurm has requeued already is
# left alone, and `incomplete` leaves a cancelled one cancelled.
go_on=$(cat "$LAUNCHER_GO_ON_FILE" 2>/dev/null)
faulty=$(cat "$LAUNCHER_FAULTY_NODE_FILE" 2>/dev/null)
rm -f "$LAUNCHER_GO_ON_FILE" "$LAUNCHER_FAULTY_NODE_FILE"
avoid=
if [[ $faulty ]]; then
    avoid=$(scontrol show job "$job" | sed -n 's/.*ExcNodeList=\([^ (][^ ]*\).*/\1,/p')${nodes[faulty]}
    sbatch --test-only "--exclude=$avoid" "--partition=$SLURM_JOB_PARTITION" --time=1 "$folder/job.sbatch" 2>/dev/null || avoid=
    echo "[launcher] ${nodes[faulty]} has a hardware fault${avoid:+, so the job goes on without $avoid}"
fi
if [[ $go_on == always ]] || { [[ $go_on ]] && [[ $(about PreemptTime) == [0-9]* ]]; }; then
    if ask about RestartCnt && [[ $answer == "${SLURM_RESTART_COUNT:-0}" ]]; then
        echo "[launcher] work is left, so job $job is requeued unless it has been cancelled"
        trap '' TERM # which the requeue sends at once, to the commands here too
        ask scontrol requeue incomplete "$job" || echo "[launcher] $answer"
        # Only a job that waits can be changed.
        [[ -z $avoid ]] || ask scontrol update "JobId=$job" "ExcNodeList=$avoid" || echo "[launcher] $answer"
    fi
fi
exit "$status"
