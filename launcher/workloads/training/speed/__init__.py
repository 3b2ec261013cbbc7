"""Makes a step of pre-training or supervised tuning faster or smaller. trial.py decides what is turned on."""
