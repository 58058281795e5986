#!/bin/bash
# Runs one line of a study in each task of a job array. From the repository's root, with its environment active:
#   sbatch --array=1-$(wc -l < STUDY.txt) experiments/study.sbatch STUDY.txt
#SBATCH --requeue
#SBATCH --open-mode=append
# With exec, SLURM's SIGTERM reaches the script itself, which saves before it stops.
eval "exec $(sed -n "${SLURM_ARRAY_TASK_ID}p" "$1")"
