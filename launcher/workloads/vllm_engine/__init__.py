"""Samples with vLLM, in processes of its own: it pins libraries that the trainer's environment need not share."""
