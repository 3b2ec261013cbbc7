"""The image that jobs run in when `container` is not set. The agent installs the other packages on it."""

# Its torch must be the one in constraints.txt, or pip replaces it at every start. CUDA 13 is what PyPI's
# wheels use; it covers Turing to Blackwell, and needs driver 580 or newer.
DEFAULT_IMAGE = "pytorch/pytorch:2.13.0-cuda13.0-cudnn9-runtime"
