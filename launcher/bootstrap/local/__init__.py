"""Runs a whole run on the machine that launched it. Standard library only, like the agent."""
