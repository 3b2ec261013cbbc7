"""Fine-tunes on Trainium, through optimum-neuron."""
