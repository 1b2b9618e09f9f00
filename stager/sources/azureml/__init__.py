"""AzureML: datastores as sources, and data assets."""
