# SageMaker training jobs. docs/sagemaker.md shows how to keep your role and bucket in a file.
cluster_type: sm_jobs
