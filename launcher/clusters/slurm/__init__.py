"""Slurm: an sbatch script a stage, chained by submit.sh."""
