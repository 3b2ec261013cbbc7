# A small open model, about 270 MB.
model:
  source: HuggingFaceTB/SmolLM2-135M
