"""A local folder or any fsspec filesystem as a store."""

import asyncio
import contextlib
import errno
import hashlib
import os
import shutil
import stat
import threading
from collections.abc import Awaitable, Callable, Iterator, Mapping
from datetime import datetime
from itertools import count, islice
from typing import Any, BinaryIO, TypeVar

from stager.errors import UsageError
from stager.files import steady_path
from stager.redaction import redact
from stager.selection.entry import CHANGE_TIME, Entry, weak_etag
from stager.selection.tar_format import extracted_name
from stager.storage import archives, walking
from stager.storage.base import (
    Call,
    Cause,
    Credential,
    Page,
    Read,
    RequestError,
    Store,
    Writer,
)
from stager.storage.body import Body, Bytes, Properties
from stager.storage.http import current_traffic
from stager.storage.open_files import is_log, is_open_for_writing
from stager.storage.signers import Signer
from stager.storage.urls import scheme_of
from stager.threads import in_thread
from stager.units import MIB

T = TypeVar("T")
Found = tuple[Entry, float | None]  # with its time. A folder's name ends with a slash
_CHUNK = 4 * MIB
_IN_ONE_TURN = 8 * MIB  # a request's whole range, so that no other comes between its chunks
_MOST_THREADS = 32
_IN_ARCHIVE = "+"  # in an ETag
# The fields in which filesystems say that a file's content changed.
_CHANGE_FIELDS = ("ETag", "etag", "generation", "mtime", "LastModified", "updated", "CRC")


def _open(url: str, options: Mapping[str, Any], label: str) -> tuple[Any, str]:
    """The fsspec filesystem of `url`, and the path in it. `label` names it in errors."""
    import fsspec

    try:
        if not scheme_of(url.rpartition("::")[2]):
            return fsspec.filesystem("file"), steady_path(url)
        filesystem, path = fsspec.core.url_to_fs(url, **archives.with_compression(url, options))
        if filesystem.protocol in ("tar", "zip"):
            return archives.Archive(filesystem), extracted_name(path)
    except Exception as error:
        raise UsageError(f"Cannot open {label}: {redact(str(error))}") from None
    return filesystem, path


def copy_file(url: str, options: Mapping[str, Any], label: str, out: BinaryIO) -> None:
    """Copy the one file at an fsspec URL. It blocks."""
    is_web = scheme_of(url) in ("http", "https")
    if is_web:
        options = {"client_kwargs": {"trust_env": True}}  # so that proxies are used
    filesystem, path = _open(url, options, label)
    try:
        out.seek(0)
        out.truncate()
        with filesystem.open(path, "rb", **({"block_size": 0} if is_web else {})) as file:
            shutil.copyfileobj(file, out)
    except Exception as error:  # each filesystem raises its own kinds
        failure = _failure(error)
        if _status(error) and failure.cause in (Cause.SERVER_ERROR, Cause.FORBIDDEN):
            raise failure from None
        raise UsageError(f"Cannot read {label}: {failure} Check the URL.") from None


def _status(error: BaseException) -> int:
    """A web server's. fsspec turns any into "not found", with the reply as the cause."""
    status = getattr(error.__cause__ or error, "status", 0)
    return status if isinstance(status, int) else 0


def _failure(error: Exception) -> RequestError:
    """Each filesystem raises its own kinds. Their `repr` may hold a request's password."""
    if isinstance(error, RequestError):
        return error
    if (status := _status(error)) in (401, 403):
        return RequestError(Cause.FORBIDDEN, f"The server answered {status}.")
    if status >= 500 or status == 429:
        return RequestError(Cause.SERVER_ERROR, f"The server answered {status}.")
    if isinstance(error, FileNotFoundError | NotADirectoryError):
        return RequestError(Cause.NOT_FOUND, "No file has this name.")
    if isinstance(error, archives.DAMAGE):
        return RequestError(Cause.CHECKSUM, f"The archive is damaged: {error}.")
    if isinstance(error, PermissionError):
        return RequestError(Cause.FORBIDDEN, f"{redact(str(error))}.")
    lasts = status or getattr(error, "errno", 0) in (errno.ELOOP, errno.ENAMETOOLONG)
    detail = f"{type(error).__name__}: {redact(str(error))[:300]}."
    return RequestError(Cause.REJECTED if lasts else Cause.SERVER_ERROR, detail)


class _ChunkedBody(Body):
    def __init__(
        self,
        properties: Properties,
        start: int,
        end: int,
        read_chunk: Callable[[int, int], Awaitable[bytes]],
    ) -> None:
        super().__init__(properties, end - start, b"")
        self._next, self._end, self._read_chunk = start, end, read_chunk

    async def _receive(self, space: memoryview) -> Bytes:
        if self._next == self._end:
            return await super()._receive(space)
        start, self._next = self._next, min(self._end, self._next + _CHUNK)
        return await self._read_chunk(start, self._next)


class FilesystemStore:
    lists_by_prefix = False
    is_unpinned = False  # a local folder of the user's, whose ETags have ctimes: see `weak_etag`
    credential = Credential(Signer())
    in_worker: Callable[[Credential], Store] | None = None

    def __init__(self, url: str, options: Mapping[str, Any], label: str | None = None) -> None:
        """`label` is the address to show, where `url` is a chain that only this process knows."""
        self.leaves_out: Callable[[str], object] = lambda name: False  # so it need not be readable
        self._options = options
        self._label = label
        self._fs, root = _open(url, options, label or redact(url))
        self._is_local = self._fs.protocol[0] == "file"
        self._archive = _archive_version(self._fs, label or redact(url))
        # Archives and FTP share one file position or socket between all reads.
        parallel = self._is_local or self._fs.async_impl
        self._lock = contextlib.nullcontext() if parallel else threading.Lock()
        self._threads = asyncio.Semaphore(_MOST_THREADS)
        self._root = root.rstrip("/") + "/" if root else ""
        self.url = self._root if self._is_local else (label or redact(url)).rstrip("/") + "/"
        self.may_be_file = not (self._is_local and os.path.isdir(root))
        self.place_of: Callable[[str], int] | None = None
        self._turn: contextlib.AbstractAsyncContextManager[None] = contextlib.nullcontext()
        if isinstance(archive := self._fs, archives.Archive):
            self.place_of = lambda name: archive.place_of(self._root + name)
            self._turn = asyncio.Lock()  # unlike the threads' own, it keeps the order
        self._walks: dict[str, Iterator[Found]] = {}
        self._markers = map(str, count())
        self.local_path = self._root if self._is_local else None

    def signed(self, attempt: Callable[..., Awaitable[T]], *args: Any) -> Awaitable[T]:
        return attempt(Signer(), *args)

    def subfolder(self, prefix: str) -> "FilesystemStore":
        if self._label:
            raise UsageError(f"A registry cannot be read through {self.url}. Give its own URL.")
        return FilesystemStore(self.url + prefix, self._options)

    def open_writer(self, call: Call) -> Writer:
        from stager.storage.folder_writer import FolderWriter

        if not self._is_local:
            raise UsageError(
                f"{self.url} can only be read as a registry. "
                "Publish to Blob storage or a local folder."
            )
        return FolderWriter(self._root, lambda name: self._properties(name).etag)

    async def _call(self, function: Callable[..., T], *args: Any, size: int | None = None) -> T:
        """With the `size` that it fetches, the engine may abandon a remote call that hangs."""

        def locked() -> T:
            with self._lock:
                return function(*args)

        try:
            if size is None or not self._fs.async_impl:
                return await asyncio.to_thread(locked)
            async with self._threads:
                return await _watched(locked, size)
        except Exception as error:
            raise _failure(error) from None

    def _properties(self, name: str) -> Properties:
        path = self._root + name
        self._forget_listing(path.rpartition("/")[0])
        if self._is_local:
            info = _local_info(os.stat(path), self.is_unpinned)
        else:
            info = self._fs.info(path)
        if info["type"] != "file":
            raise RequestError(Cause.FOLDER, "This is not a file. Name files, or use --include.")
        if problem := info.get("problem"):
            raise RequestError(Cause.BAD_NAME, f"It cannot be staged: {problem}.")
        return _describe(info, self._archive)

    def _forget_listing(self, folder: str) -> None:
        """s3fs and others answer from the listings that they keep, which would hide a change."""
        self._fs.invalidate_cache(folder.rstrip("/"))

    async def properties(self, name: str) -> Properties:
        return await self._call(self._properties, name, size=0)

    def _before_reading(self, name: str) -> Properties:
        properties = self._properties(name)
        if self._is_local and not is_log(name) and is_open_for_writing(self._root + name):
            raise RequestError(Cause.CHANGED, "It is open for writing. Close it, and try again.")
        return properties

    async def open(self, read: Read) -> Body | None:
        async with self._turn:
            return await self._open(read)

    async def _open(self, read: Read) -> Body | None:
        properties = await self._call(self._before_reading, read.name, size=0)
        if read.if_none_match in (properties.etag, weak_etag(properties.etag)):
            return None
        if read.if_match and _is_still(read.if_match, properties.etag):
            properties = properties._replace(etag=read.if_match)
        if read.if_match not in (None, properties.etag) or read.offset > properties.size:
            raise RequestError(Cause.CHANGED, "The file changed.")
        if properties.size > read.length == 0:
            raise RequestError(Cause.CHANGED, "The file is no longer empty.")

        async def read_chunk(start: int, stop: int) -> bytes:
            arguments = read.name, start, stop, properties
            return await self._call(self._read_unchanged, *arguments, size=stop - start)

        end = min(properties.size, read.offset + read.length)
        if 0 < (length := end - read.offset) <= (_IN_ONE_TURN if self.place_of else _CHUNK):
            return Body(properties, length, await read_chunk(read.offset, end))
        return _ChunkedBody(properties, read.offset, end, read_chunk)

    def _read_unchanged(self, name: str, start: int, stop: int, expected: Properties) -> bytes:
        chunk: bytes = self._fs.cat_file(self._root + name, start=start, end=stop)
        if len(chunk) != stop - start or not _is_still(expected.etag, self._properties(name).etag):
            raise RequestError(Cause.CHANGED, "The file changed.")
        return chunk

    async def list_page(self, prefix: str, marker: str, shallow: bool, most: int) -> Page:
        begin = self._walk_local if self._is_local else self._walk
        walk = self._walks.pop(marker, None) if marker else begin(prefix, shallow)
        if walk is None:  # a walk that failed cannot go on, and must not look finished
            raise RequestError(Cause.REJECTED, "The listing broke off. Run the command again.")
        found: list[Found] = await self._call(list, islice(walk, most))
        marker = next(self._markers) if len(found) == most else ""
        if marker:
            self._walks[marker] = walk
        entries = [entry for entry, _ in found if not entry.path.endswith("/")]
        folders = [entry.path for entry, _ in found if entry.path.endswith("/")]
        modified = {entry.path: time for entry, time in found if time is not None}
        return Page(entries, folders, marker, modified)

    def _walk(self, prefix: str, shallow: bool) -> Iterator[Found]:
        folder = prefix[: prefix.rfind("/") + 1]
        self._forget_listing(self._root + folder)
        try:
            children = self._fs.ls(self._root + folder, detail=True)
        except (FileNotFoundError, NotADirectoryError):
            return
        found = {}
        for info in children:
            full = info["name"].rstrip("/").lstrip("/")
            if len(full) > len((self._root + folder).strip("/")):
                slash = "/" if info["type"] == "directory" else ""
                found[folder + full.rpartition("/")[2] + slash] = info
        for name, info in sorted(found.items()):
            if not name.startswith(prefix) or name.startswith(".stager-"):
                continue
            if name.endswith("/"):
                yield from [(Entry(name), None)] if shallow else self._walk(name, shallow)
            elif problem := info.get("problem"):
                yield Entry(name, problem=problem), None
            elif info["type"] == "file":
                yield _listed(name, info, self._archive)

    def _walk_local(self, prefix: str, shallow: bool) -> Iterator[Found]:
        def enters(name: str) -> bool:
            return not shallow and name.startswith(prefix)

        folder = prefix[: prefix.rfind("/") + 1]
        for name, found in walking.walk(self._root, enters, follow_links=True, folder=folder):
            if not name.startswith(prefix) and name != folder:
                continue
            if isinstance(found, RequestError):
                if found.cause is Cause.UNREADABLE:  # the listing must not look whole
                    if name and self.leaves_out(name):
                        continue
                    raise RequestError(Cause.FORBIDDEN, f"{self._root}{name}: {found}")
                yield Entry(name.removesuffix("/"), problem=found.detail), None
            elif not name.endswith("/"):
                yield _listed(name, _local_info(found, self.is_unpinned))
            elif shallow:
                yield Entry(name), None

    async def close(self) -> None:
        self._walks.clear()


async def _watched(function: Callable[[], T], size: int) -> T:
    """It shows no progress, so the engine allows it the time of an upload of `size` bytes."""
    traffic = current_traffic.get()
    traffic.waiting, traffic.sent = True, size
    try:
        result = await in_thread(function)
    finally:
        traffic.waiting = False
    traffic.received += size
    return result


def _local_info(status: os.stat_result, with_ctime: bool) -> dict[str, Any]:
    return {
        "type": "file" if stat.S_ISREG(status.st_mode) else "other",
        "size": status.st_size,
        "mtime": status.st_mtime,
        "created": status.st_ctime,  # as fsspec has it
        "changed_ns": status.st_ctime_ns if with_ctime else None,
    }


def has_weak_etag(status: os.stat_result, etag: str) -> bool:
    return _describe(_local_info(status, False)).etag == weak_etag(etag)


def _is_still(pinned: str, etag: str) -> bool:
    """A stored manifest may have a member's ETag without its archive's."""
    return weak_etag(pinned) in (weak_etag(etag), etag.partition(_IN_ARCHIVE)[0])


def _archive_version(filesystem: Any, label: str) -> str:
    """Of the archive that a filesystem has opened, if it is one."""
    if (file := getattr(filesystem, "of", None)) is None:
        return ""
    try:
        return _describe(file.fs.info(file.path)).etag
    except Exception as error:  # each filesystem raises its own kinds
        raise UsageError(f"Cannot open {label}: {redact(str(error))}") from None


def _listed(name: str, info: Mapping[str, Any], archive: str = "") -> Found:
    about = _describe(info, archive)
    return Entry(name, about.size, about.etag), about.modified


def _describe(info: Mapping[str, Any], archive: str = "") -> Properties:
    """Manifests store the ETag, so it must not change between releases. A time of 0 is none."""
    stamp = next((info[field] for field in _CHANGE_FIELDS if info.get(field)), info.get("created"))
    if hasattr(stamp, "timestamp"):  # some filesystems list a number, and describe with a date
        stamp = stamp.timestamp()  # type: ignore[union-attr]
    etag = hashlib.blake2b(f"{info['size']} {stamp}".encode(), digest_size=8).hexdigest()
    if archive and "CRC" not in info:  # a reproducible tar gives every member the same time
        etag += _IN_ARCHIVE + archive
    if info.get("changed_ns"):
        etag += f"{CHANGE_TIME}{info['changed_ns']:x}"
    modified = info.get("mtime", info.get("LastModified"))
    if isinstance(modified, datetime):
        modified = modified.timestamp()
    is_time = isinstance(modified, int | float)
    return Properties(info["size"], etag, modified=modified if is_time else None)


def relative_to(root_url: str, url: str) -> str | None:
    """The name under a store's `url` that a full URL points to, if it points under it."""
    url = url.removeprefix("file://")
    return url[len(root_url) :] if url.startswith(root_url) else None
