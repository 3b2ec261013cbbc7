#!/usr/bin/env bash
# Submits llama-7b-finetune-abcde to Slurm, all of it or none. Needs only bash and Slurm's commands.
# If it is cut short, run it again: it finds the jobs that were submitted, and adds the rest.
# Quoted text is meant literally: shellcheck's hints about it do not apply.
# shellcheck disable=SC1003,SC1112,SC2016,SC2088,SC2089,SC2090
set -euo pipefail
cd -- "$(dirname -- "${BASH_SOURCE[0]}")"

stages=(training)
job_names=(llama-7b-finetune-abcde-training)
# For each stage, all those that it waits for, so that cancelling one job cannot start another too soon.
waits_for=('')
dependency=afterany
after=''

written=/results/llama-7b-finetune-abcde
if [[ ! . -ef $written ]]; then
    echo "error: the scripts here are for $written, and this folder is a copy or has been moved." \
        "To launch it anew, use --config-path with it." >&2
    exit 2
fi

# These would beat the #SBATCH lines.
unset SBATCH_EXCLUSIVE SBATCH_EXPORT SBATCH_GPUS_PER_NODE SBATCH_JOB_NAME SBATCH_MEM_PER_NODE SBATCH_OPEN_MODE SBATCH_OUTPUT SBATCH_REQUEUE SBATCH_SIGNAL SBATCH_TIMELIMIT

# A job that this shell is in must not pass for ours, which would then requeue it or take its place in a group.
[[ -z ${SLURM_JOB_ID-} || ${TMPDIR-} != *"$SLURM_JOB_ID"* ]] || unset TMPDIR
[[ -z ${SLURM_JOB_ID-} ]] || unset CUDA_VISIBLE_DEVICES ROCR_VISIBLE_DEVICES GPU_DEVICE_ORDINAL "${!SRUN_@}" "${!PMI@}"
for name in "${!SLURM_@}"; do
    case $name in
    SLURM_CONF | SLURM_CONF_SERVER | SLURM_CLUSTERS | SLURM_JWT) ;;
    SLURM_ARRAY_* | SLURM_CPU_BIND* | SLURM_MEM_PER_* | SLURM_*_PER_TASK) unset "$name" ;;
    *) [[ -z ${SLURM_JOB_ID-} || $name == SLURM_JOB_ID ]] || unset "$name" ;;
    esac
done
[[ -z ${LAUNCHER_ATTEMPT-} ]] || unset "${!LAUNCHER_@}"
[[ -z ${MASTER_ADDR-} ]] || unset "${!TORCHELASTIC_@}" {,LOCAL_,GROUP_,ROLE_}{RANK,WORLD_SIZE}
unset SLURM_JOB_ID

if command -v flock >/dev/null; then
    exec 9>submit.lock
    flock 9 2>/dev/null || true
fi
if [[ -e submitted ]]; then
    echo "error: this run has been submitted already." >&2
    exit 2
fi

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

# minutes TIME: prints nothing for no limit.
minutes() {
    [[ $1 =~ ^(([0-9]+)-)?(([0-9]+):)?([0-9]+):[0-9]+$ ]] || return 0
    echo $((10#0${BASH_REMATCH[2]} * 1440 + 10#0${BASH_REMATCH[4]} * 60 + 10#${BASH_REMATCH[5]}))
}

# usual_memory SCRIPT PARTITION: prints the megabytes a node that the site gives the job unasked, if it says.
usual_memory() {
    local site cpus gpus
    site=$(scontrol show partition "$2" 2>/dev/null; scontrol show config 2>/dev/null) || true
    cpus=$(sed -n 's/^#SBATCH --cpus-per-task=//p' "$1")
    gpus=$(sed -En 's/^#SBATCH --(gpus-per-node|gres)=(.*:)?([0-9]+)$/\3/p' "$1")
    if [[ $gpus && $site =~ DefMemPerGPU\ *=\ *([0-9]+) ]]; then
        echo $((BASH_REMATCH[1] * gpus))
    elif [[ $site =~ DefMemPer(CPU|Node)\ *=\ *([0-9]+) ]]; then
        [[ ${BASH_REMATCH[1]} == CPU ]] || cpus=1
        echo $((BASH_REMATCH[2] * ${cpus:-1}))
    fi
}

# size SCRIPT PARTITION: adds flags to $fitted, so that the CPUs and memory that follow from the model are
# never less than the site gives unasked, and never keep the job from starting.
size() {
    local fallback cpus='' memory=('') asked usual one other flags
    fallback=$(sed -n 's/^# Sized for the model.*: //p' "$1")
    [[ $fallback ]] || return 0
    [[ $fallback != --cpus* ]] || cpus=${fallback%% *}
    asked=$(sed -n 's/^#SBATCH --mem=\([0-9]*\)G$/\1/p' "$1")
    if [[ $fallback == *--mem=* && $asked ]]; then
        usual=$(usual_memory "$1" "$2")
        ((${usual:-0} <= asked * 1024)) || memory=("--mem=$usual" '')
        memory+=(--mem=0 ${usual:+"--mem=$usual"})
    fi
    for one in "${memory[@]}"; do
        for other in '' $cpus; do
            read -ra flags <<<"${fitted[*]-} $one $other"
            if ask sbatch --test-only ${flags[@]+"${flags[@]}"} "$1"; then
                [[ $one$other == "${memory[0]}" ]] || echo "note: the site refuses what ${1%/job.sbatch} asks" \
                    "for its model, so it runs with ${one:+$one${other:+ }}$other." >&2
                fitted=(${flags[@]+"${flags[@]}"})
                return 0
            fi
            [[ ! $answer =~ $away ]] || return 1
        done
    done
}

# fit SCRIPT: sets $fitted to the flags that bring its time limit, its warning and its size within the partition's.
# It fails for a job that can never start, which plain sbatch would accept.
fit() {
    local partition name limit lead longest usual
    partition=$(sed -n 's/^#SBATCH --partition=//p' "$1") fitted=()
    limit=$(minutes "$(sed -n 's/^#SBATCH --time=//p' "$1")")
    lead=$(sed -n 's/^#SBATCH --signal=B:USR1@//p' "$1")
    ! ask sbatch --test-only "$1" || partition=${answer##* in partition }
    [[ ! $answer =~ $away ]] && ask sinfo --noheader --all --format='%P %l %L' || return 1
    read -r name longest usual < <(awk -v p="${partition%%[,$'\n']*}" \
        '$1 == p || $1 == p "*" || (p == "" && $1 ~ /\*$/)' <<<"$answer") || true
    longest=$(minutes "$longest") usual=$(minutes "$usual")
    if [[ $limit && $longest ]] && ((limit > longest)); then
        echo "note: the partition allows $longest minutes, so ${1%/job.sbatch} runs as jobs of that length," \
            "each going on from the checkpoint of the one before." >&2
        limit=$longest fitted+=("--time=$longest")
    fi
    limit=${limit:-${usual:-$longest}}
    if [[ $limit && $lead ]] && ((lead > limit * 15)); then
        fitted+=("--signal=B:USR1@$((limit * 15))")
    fi
    size "$1" "${name%\*}" && ask sbatch --test-only ${fitted[@]+"${fitted[@]}"} "$1"
}

ids=()
refused() {
    if [[ $answer =~ $away ]]; then
        echo "error: Slurm does not answer: $answer"$'\n'"Submit again later; no job will be submitted twice." >&2
        exit 3
    fi
    echo "error: Slurm refused the stage $1: $answer" >&2
    if [[ ${ids[*]-} ]]; then
        scancel "${ids[@]}" && rm -f -- "${stages[@]/%//job_id}" && echo "The jobs before it were cancelled." >&2
    fi
    exit 3
}

# send STAGE NAME FLAG...: prints the job's id. An empty job_id means that an earlier try may have got through.
send() {
    local id=
    [[ ! -e $1/job_id ]] || id=$(squeue --noheader --all --format=%A "--name=$2") || return
    : >"$1/job_id"
    if [[ $id ]]; then echo "$id"; else sbatch --parsable "${@:3}" "$1/job.sbatch"; fi
}

for i in "${!stages[@]}"; do
    mkdir -p "${stages[i]}/logs"
    fit "${stages[i]}/job.sbatch" || refused "${stages[i]}"
    times[i]=${fitted[*]-}
done

for i in "${!stages[@]}"; do
    stage=${stages[i]}
    if [[ ! -s $stage/job_id ]]; then
        earlier=
        for other in ${waits_for[i]}; do earlier+=:$(<"$other/job_id"); done
        # A job that waits for no other is held until the last is in.
        read -ra flags <<<"${times[i]}"
        [[ $earlier ]] || flags+=(--hold)
        [[ -z $after$earlier ]] || flags+=("--dependency=$dependency$after$earlier" --kill-on-invalid-dep=yes)
        ask send "$stage" "${job_names[i]}" "${flags[@]}" || refused "$stage"
        sed -n 's/^\([0-9][0-9]*\)\(;.*\)\{0,1\}$/\1/p' <<<"$answer" >"$stage/job_id"
    fi
    ids+=("$(<"$stage/job_id")")
done

# A held job has priority 0. An earlier try may have released it, and then it may be over by now.
release() {
    local priority
    priority=$(squeue --noheader --all --format=%Q "--name=${job_names[$1]}") || return
    [[ $priority != 0 ]] || scontrol release "${ids[$1]}"
}
for i in "${!stages[@]}"; do
    [[ ${waits_for[i]} ]] || ask release "$i" || refused "${stages[i]}"
done
touch submitted
if [[ $(squeue --noheader --Format=Requeue "--jobs=${ids[0]}" 2>/dev/null) == 0* ]]; then
    echo "note: these jobs may not be requeued, so a stage cannot go on by itself after its time limit" \
        "or a lost node. It saves its work, and the verb resume goes on from there." >&2
fi
for stage in "${stages[@]}"; do echo "$stage: job $(<"$stage/job_id")"; done
