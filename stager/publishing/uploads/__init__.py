"""`upload`: local files into Blob storage, under their own names."""
