"""Storage, one attempt per call: URLs, credentials, Blob REST and other filesystems."""
