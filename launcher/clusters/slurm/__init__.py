"""Runs each stage on Slurm as an sbatch script, and chains them in submit.sh."""
