"""The agent runs on every node, around run.sh. It needs only the standard library of Python 3.9 or newer."""
