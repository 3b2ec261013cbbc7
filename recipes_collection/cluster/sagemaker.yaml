# Another name for cluster=sm_jobs.
cluster_type: sm_jobs
