# The newest complete checkpoint of the earlier stage, whatever its strategy, as one model.
take: checkpoint
