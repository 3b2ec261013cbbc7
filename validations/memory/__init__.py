"""What a training step needs of a device's memory, from arithmetic alone."""
