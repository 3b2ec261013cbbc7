"""This code runs inside one back end's jobs, around the agent, and may use that back end's SDK."""
