"""A source and a selection, as one stream of entries."""
