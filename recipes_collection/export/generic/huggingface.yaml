# A folder for transformers and vLLM, with a model card.
formats: [huggingface]
