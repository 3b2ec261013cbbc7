# The tiny model's newest checkpoint as one float32 model.
take: checkpoint
model:
  dtype: float32
