# Slurm, with the site's defaults. docs/slurm.md shows how to keep your partition and account in a file.
cluster_type: slurm
