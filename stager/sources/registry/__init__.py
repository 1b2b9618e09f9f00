"""Named, numbered versions of datasets, kept in a container or a folder."""
