"""A node's side of a cluster: the hook, ranks, readiness and recipes."""
