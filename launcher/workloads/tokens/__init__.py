"""Turns records into tokens. Training, evaluation, `preview` and `chat` all go this one way."""
