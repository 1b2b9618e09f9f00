"""What a dataset holds, found without downloading it."""
