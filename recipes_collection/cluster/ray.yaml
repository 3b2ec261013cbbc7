# A running Ray cluster, reached through its Jobs API. Set cluster.address if that is not on this machine.
cluster_type: ray
