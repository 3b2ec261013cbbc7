"""Renders Kubernetes manifests, submits them, and follows the pods."""
