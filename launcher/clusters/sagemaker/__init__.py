"""Runs one stage as a SageMaker training job, and several as a SageMaker Pipeline."""
