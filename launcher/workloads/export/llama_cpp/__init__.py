"""Writes the format `gguf`: a model as one file for llama.cpp, and a Modelfile for Ollama."""
