"""What runs on a login node that is reached over SSH."""
