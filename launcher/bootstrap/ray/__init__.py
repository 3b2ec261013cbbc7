"""This code runs inside a Ray cluster that is given a run: `cluster=ray`, and a RayJob on Kubernetes."""
