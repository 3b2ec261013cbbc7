"""What runs on a Slurm login node before the jobs are queued."""
