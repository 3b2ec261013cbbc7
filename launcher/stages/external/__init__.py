"""Holds the stages that run other people's code: a user's script, or another trainer."""
