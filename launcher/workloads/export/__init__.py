"""Holds the workload of the stage `export`: a Hugging Face folder, its model card, ONNX, GGUF and the upload."""
