"""What a dataset is made of: entries, lists, selection, shards, manifest files. No network."""
