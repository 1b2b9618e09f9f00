"""A destination folder and its records, for the runs that write it and for all that read it."""
