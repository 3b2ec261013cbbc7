"""This code runs in the training container, around the agent. Python 3.9 with boto3 is enough."""
