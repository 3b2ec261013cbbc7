"""What must run inside one back end, with that back end's SDK, before the agent starts."""
