#!/usr/bin/env bash
# Submits llama-7b-finetune-abcde to Slurm, all of it or none. Needs only bash and Slurm's commands.
# If it is cut short, run it again: it finds the jobs that were submitted, and adds the rest.
# Quoted text is meant literally: shellcheck's hints about it do not apply.
# shellcheck disable=SC1003,SC1112,SC2016,SC2088,SC2089,SC2090
set -euo pipefail
cd -- "$(dirname -- "${BASH_SOURCE[0]}")"

stages=(training)
job_names=(llama-7b-finetune-abcde-training)
dependency=afterany
after=''

# These would beat the #SBATCH lines, or leak in from an allocation that this shell is in.
unset SBATCH_EXCLUSIVE SBATCH_EXPORT SBATCH_GPUS_PER_NODE SBATCH_JOB_NAME SBATCH_MEM_PER_NODE SBATCH_OPEN_MODE SBATCH_OUTPUT SBATCH_TIMELIMIT
unset "${!SLURM_CPU_BIND@}" "${!SLURM_MEM_PER_@}" SLURM_CPUS_PER_TASK SLURM_TRES_PER_TASK

if command -v flock >/dev/null; then
    exec 9>submit.lock
    flock 9 2>/dev/null || true
fi
if [[ -e submitted ]]; then
    echo "error: this run has been submitted already." >&2
    exit 2
fi

earlier=
refused() {
    echo "error: Slurm refused the stage $1: $2" >&2
    if [[ $earlier ]]; then
        IFS=: read -ra ids <<<"${earlier#:}"
        scancel "${ids[@]}" && rm -f -- */job_id && echo "The jobs before it were cancelled." >&2
    fi
    exit 3
}

# Plain sbatch accepts a job that can never start; --test-only does not.
for stage in "${stages[@]}"; do
    mkdir -p "$stage/logs"
    answer=$(sbatch --test-only "$stage/job.sbatch" 2>&1) || refused "$stage" "$answer"
done

for i in "${!stages[@]}"; do
    stage=${stages[i]}
    if [[ ! -s $stage/job_id ]]; then
        # Each job waits for all before it, so that cancelling one cannot start the next too soon.
        # The first is held until the last is in.
        flags=(--parsable)
        [[ $earlier ]] || flags+=(--hold)
        [[ -z $after$earlier ]] || flags+=("--dependency=$dependency$after$earlier" --kill-on-invalid-dep=yes)
        id=
        [[ ! -e $stage/job_id ]] || id=$(squeue --noheader --format=%A "--name=${job_names[i]}")
        : >"$stage/job_id"
        [[ $id ]] || id=$(sbatch "${flags[@]}" "$stage/job.sbatch" 2>sbatch.err) || refused "$stage" "$(<sbatch.err)"
        echo "${id%%;*}" >"$stage/job_id"
    fi
    earlier+=:$(<"$stage/job_id")
    echo "$stage: job $(<"$stage/job_id")"
done

scontrol release "$(<"${stages[0]}/job_id")" 2>sbatch.err || refused "${stages[0]}" "$(<sbatch.err)"
rm -f sbatch.err
touch submitted
