"""A selection as a read-only folder. Only `operations` and `kernel` need pyfuse3."""
