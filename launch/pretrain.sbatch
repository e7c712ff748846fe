#!/usr/bin/env bash
# A SLURM job to copy and edit. `vitscale submit` writes one like it from options.
#
#   sbatch launch/pretrain.sbatch [RECIPE] [key=value ...]
#
#SBATCH --job-name=pretrain
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=8
#SBATCH --gres=gpu:8
#SBATCH --cpus-per-task=12
#SBATCH --time=24:00:00
#SBATCH --signal=USR1@300
#SBATCH --requeue
#SBATCH --open-mode=append
#
# Add --mem=0 for all of each node's memory: a site's default is often too little.
# Any SBATCH_* variable in your shell beats the lines above.

# Your site's set-up goes here, such as:
# module load cuda
# source .venv/bin/activate

container=()  # Such as (apptainer exec --nv vitscale.sif), or (--container-image=...) for pyxis
command=(vitscale pretrain "$@" --ranks "$SLURM_NTASKS")
max_crashes=3

# Run one task for each GPU. Requeue after a stop, and after a limited number of crashes in a row.
crashes=.vitscale-crashes-$SLURM_JOB_ID
trap 'ended_by_slurm=yes' TERM  # scancel, or a requeue that SLURM is already making
export SRUN_CPUS_PER_TASK=${SLURM_CPUS_PER_TASK:-1}
status=0
srun --kill-on-bad-exit=0 --wait=90 "${container[@]}" "${command[@]}" || status=$?

requeue() {
    local job=$SLURM_JOB_ID  # For one task of an array, this id may stand for them all.
    if [[ -n ${SLURM_ARRAY_JOB_ID:-} ]]; then job=${SLURM_ARRAY_JOB_ID}_$SLURM_ARRAY_TASK_ID; fi
    echo "$1: requeueing job $job."
    if scontrol requeue "$job"; then
        sleep 60  # SLURM ends this script while it sleeps.
    else
        echo "SLURM did not requeue job $job. Submit it again to resume from the last checkpoint."
        rm -f "$crashes"
    fi
    exit "$status"
}
recorded_crashes() { cat "$crashes" 2>/dev/null | wc -l; }
if [[ -z ${ended_by_slurm:-} ]]; then
    trap - TERM
    case $status in
        0 | 2 | 3) ;;  # Finished, refused, or diverged: another try would end the same way.
        75)
            rm -f "$crashes"
            requeue "Stopped and saved"
            ;;
        *)
            count=$(($(recorded_crashes) + 1))
            echo "$status" >>"$crashes"
            # A full disk loses the record. Every earlier start then counts as a crash.
            if (($(recorded_crashes) != count)); then count=$((${SLURM_RESTART_COUNT:-0} + 1)); fi
            if ((count <= max_crashes)); then requeue "Crash $count, with status $status"; fi
            echo "Crash $count, with status $status: giving up."
            ;;
    esac
fi
rm -f "$crashes"
exit "$status"
