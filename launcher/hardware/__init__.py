"""What a node is made of, and the variables that its fabric needs."""
