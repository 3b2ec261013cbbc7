"""`cluster=ray`: a run is one Ray job, whose driver places the stages in turn."""
