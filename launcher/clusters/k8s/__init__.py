"""Kubernetes: manifests, their submission, and what runs inside the pods."""
