"""Benchmarks, all on loopback. `make bench` installs the peers and runs them."""
