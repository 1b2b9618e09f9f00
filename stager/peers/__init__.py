"""One read of storage for a whole cluster: each node fetches a part, and passes it on."""
