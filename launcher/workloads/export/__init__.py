"""Holds the workload of the stage `export`: a Hugging Face folder, its model card, and an ONNX graph."""
