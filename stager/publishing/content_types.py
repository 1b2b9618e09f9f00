"""The Content-Type that an uploaded file gets."""

import functools
import mimetypes
import posixpath

_MORE_TYPES = {
    ".gz": "application/gzip",  # never a Content-Encoding, which would have clients unpack it
    ".jsonl": "application/jsonl",
    ".log": "text/plain",
    ".md": "text/markdown",
    ".parquet": "application/vnd.apache.parquet",
    ".toml": "application/toml",
    ".webp": "image/webp",
    ".yaml": "application/yaml",
    ".yml": "application/yaml",
}


@functools.cache
def _types() -> dict[str, str]:
    """Python's own table and not the machine's, so that every node agrees."""
    return mimetypes.MimeTypes().types_map[True] | _MORE_TYPES


def content_type(name: str) -> str:
    return _types().get(posixpath.splitext(name)[1].lower(), "application/octet-stream")
