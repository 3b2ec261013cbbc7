# The forward pass as an ONNX graph, checked against PyTorch.
formats: [onnx]
