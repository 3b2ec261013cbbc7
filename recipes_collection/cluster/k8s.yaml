# Kubernetes, in the current context and its namespace. docs/kubernetes.md shows how to add a volume.
cluster_type: k8s
