# Both formats. Offline.
formats: [huggingface, onnx]
