# This machine. The launcher detects its devices and stays in the foreground.
cluster_type: local
