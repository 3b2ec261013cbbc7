"""Runs on every node, around run.sh. Standard library only, Python 3.9 or newer."""
