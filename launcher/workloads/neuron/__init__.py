"""Fine-tuning on Trainium, through optimum-neuron."""
