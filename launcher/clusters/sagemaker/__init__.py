"""SageMaker training jobs. One stage is a job; several are a SageMaker Pipeline."""
