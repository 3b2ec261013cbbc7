"""Names the image that jobs run in when `container` is not set. The agent installs the other packages on it."""

# Its torch must be the one in constraints.txt, or pip replaces it at every start. CUDA 13 is what PyPI's
# wheels use; it covers Turing to Blackwell, and needs driver 580 or newer.
DEFAULT_IMAGE = "pytorch/pytorch:2.13.0-cuda13.0-cudnn9-runtime"

# The newest that optimum-neuron 0.4.5 accepts: its Neuron SDK, and Python below 3.12.
NEURON_TAG = "pytorch-training-neuronx:2.8.0-neuronx-py311-sdk2.26.1-ubuntu22.04"


def for_device(image: str | None, device: str) -> str | None:
    """Returns `image`, unless it is the default one and the job needs Neuron's."""
    return f"public.ecr.aws/neuron/{NEURON_TAG}" if image == DEFAULT_IMAGE and device == "trainium" else image
