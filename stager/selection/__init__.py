"""What a dataset is made of: entries, globs, selections, shards, manifests and tars."""
