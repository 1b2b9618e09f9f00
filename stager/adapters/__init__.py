"""stager inside other libraries. Each module imports its own library, and this one none."""
