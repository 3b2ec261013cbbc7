# One file for llama.cpp, and a Modelfile for Ollama.
formats: [gguf]
