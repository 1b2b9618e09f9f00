"""A selection as a read-only fsspec filesystem, `stager://`.

The first part of a URL may name the source, as `NAME:3` or as `@` and a percent-encoded SOURCE. It
may end with `~` and a file's key, and the URL then stands for that content and no other.

Hugging Face and fsspec's caches keep copies by URL alone, so they get files only under such a URL.
Nothing in their arguments tells them from other callers, so the call stack does.
"""

import errno
import functools
import hashlib
import os
import pickle
import re
import sys
import traceback
from collections.abc import Mapping, Sequence
from datetime import UTC, datetime
from typing import Any, NoReturn, Unpack
from urllib.parse import quote, unquote

from fsspec.spec import AbstractBufferedFile, AbstractFileSystem

from stager.adapters.files import Files, Outcome, Span, or_raise, refuse_left_out
from stager.errors import UsageError
from stager.files import Place, atomic_write, temporary_beside
from stager.options import ReadOptions
from stager.redaction import hide_signatures, redact
from stager.sources.registry import NAME, NUMBER, REGISTRY_VARIABLE
from stager.sources.request import request_hash
from stager.units import KIB

__all__ = ["StagerFileSystem"]

Info = dict[str, Any]
Bounds = Sequence[int | None] | int | None

_ROOT = re.compile(rf"{NAME}:[\w.-]+|@.+")
_NUMBERED = re.compile(rf"{NAME}:(?:{NUMBER})")
_KEYED = re.compile(r"(.*)~([0-9a-f]{32})")
_HUGGING_FACE, _FSSPEC_CACHES = "datasets.data_files", "fsspec.implementations.cached"
_PLACES = ("source", "args", "files", "registry", "storage_options")  # may hold a credential
_SECRET_NAME = re.compile(r"(?i)key|secret|token|passw|credential|auth|signature|cookie")
_PICKLED = ("_files", "failures", "_identity", "_source", "_root")


class StagerFileSystem(AbstractFileSystem):  # type: ignore[misc]
    """The selected files of `source`, each at its name, as they are when this is made.

    Listing makes no request, and reads go through the cache that mounts use. The options are
    named after the flags of `stager mount`. The names that `allow_missing` let go are in
    `failures`. A URL such as `stager://photos:3/a.jpg` needs no `source`.
    """

    protocol = "stager"
    blocksize = 64 * KIB  # only spares small reads a trip to the reader, which runs ahead itself
    # fsspec knows an instance by the text of its arguments. That would confuse two long columns
    # of names, and hide that a list file was edited or that NAME:latest has moved.
    cachable = False

    def __init__(self, source: Place | None = None, **options: Unpack[ReadOptions]) -> None:
        given: Any = dict(options)
        given.pop("hf", None)  # Hugging Face adds its own settings to every filesystem's
        root, _ = given.pop("url_root", ""), given.pop("url_registry", "")
        named = unquote(root[1:]) if root.startswith("@") else root
        if source is None and not named:
            raise UsageError(
                "stager:// needs a source. Name it in the URL, as in stager://NAME:3/path, or "
                'pass storage_options={"source": URL_OR_MANIFEST}.'
            )
        if hide_signatures(named) != named:
            raise UsageError(
                "Other tools store and print a stager:// URL, so it may not hold a SAS. "
                "Give the SAS with `sas_file`, or in the environment."
            )
        arguments = given | {"source": source}
        if _FSSPEC_CACHES in _callers() and _without_credentials(arguments) != arguments:
            raise UsageError(
                "fsspec's caches put their arguments into pickles, so these may not hold a "
                "credential. Give it with `sas_file`, or in the environment. Or leave out "
                "simplecache, filecache or blockcache: stager:// has a cache of its own."
            )
        super().__init__()
        place = os.fspath(named if source is None else source)
        self._files, self.failures = Files.open(place, given, guess=True, with_archived=True)
        self._source = os.path.abspath(place) if os.path.exists(place) else redact(place)
        found, url = len(self._files.index), self._files.source.url
        refuse_left_out(self.failures, found, self._files.options.allow_missing, url)
        # Beside a `source`, what looks like a root may be just the name of a folder.
        is_folder = source is not None and self._files.index.is_folder(root)
        self._root: str = root if named == place and not is_folder else ""
        self._identity = os.urandom(16).hex()
        if _NUMBERED.fullmatch(self._root):
            self.__dict__.update(_strip_protocol=self._strip_version)

    @property
    def _fs_token(self) -> str:
        return self._identity

    def __reduce__(self) -> tuple[Any, ...]:
        state = {name: vars(self)[name] for name in _PICKLED}
        return _restore, (pickle.dumps((type(self), state)),)

    def to_dict(self, *, include_password: bool = True) -> dict[str, Any]:
        """Like a pickle, this and `to_json` hold no credential."""
        return _without_credentials(super().to_dict(include_password=include_password))

    @classmethod
    def _get_kwargs_from_urls(cls, path: str) -> dict[str, str]:
        root, _ = _without_key(cls._strip_protocol(path).partition("/")[0])
        # fsspec reuses a cache that has the same arguments, with the filesystem behind it.
        registry = request_hash(redact(os.environ.get(REGISTRY_VARIABLE, "")))
        return {"url_root": root, "url_registry": registry} if _ROOT.fullmatch(root) else {}

    @classmethod
    def _strip_protocol(cls, path: Any) -> Any:
        stripped = super()._strip_protocol(path)
        return stripped if isinstance(stripped, list) else stripped.lstrip("/")

    def _strip_version(self, path: Any) -> Any:
        """A cache files its copy under this. Two registries may each have a NAME:3."""
        path = type(self)._strip_protocol(path)
        if sys._getframe(1).f_globals["__name__"] != _FSSPEC_CACHES or not self.exists(path):
            return path
        return self._keyed(path, self.info(path))

    def _find(self, path: str) -> tuple[str, int | None]:
        """The name that `path` has in the selection, and its position unless it is a folder."""
        index, whole = self._files.index, self._strip_protocol(path)
        first, _, name = whole.partition("/")
        root, key = _without_key(first)
        is_own = root == self._url_root and not index.is_folder(first)
        if not (self._root or is_own) and (root or key is None or index.is_folder(first)):
            name, key = whole, None
        elif root != self._root and not is_own:
            raise _error(errno.ENOENT, whole)
        position = index.find(name)
        if position is None and not index.is_folder(name):
            raise _error(errno.ENOENT, whole)
        if key is not None and (position is None or key != self._key(position)):
            raise OSError(errno.ESTALE, "The file has changed since this URL was made", whole)
        return name, position

    def _key(self, position: int) -> str:
        entry = self._files.index[position]
        # An ETag means something only beside its blob's address.
        place = self._files.source.url if entry.etag else ""
        facts = place, entry.blob_name, entry._replace(path="", row=None)
        return hashlib.blake2b(ascii(facts).encode(), digest_size=16).hexdigest()

    def ukey(self, path: str) -> str:
        """It changes when the content of the file does, or of any file in the folder."""
        info = self.info(path)
        if info["type"] == "file":
            return str(info["ukey"])
        below = self.find(path, detail=True).items()
        keys = sorted((name.removeprefix(info["name"]), item["ukey"]) for name, item in below)
        return hashlib.blake2b(ascii(keys).encode(), digest_size=16).hexdigest()

    def checksum(self, path: str) -> int:
        return int(self.ukey(path), 16)

    def modified(self, path: str) -> datetime:
        """DuckDB reuses what it has read while this stays the same, so it follows the content.

        The seconds are the blob's own where a listing gave them. A manifest holds no times.
        """
        position, key = self._find(path)[1], self.checksum(path)
        known = None if position is None else self._files.index.modified(position)
        seconds, microseconds = divmod(key % 10**15, 10**6)
        return datetime.fromtimestamp(int(known or seconds), UTC).replace(microsecond=microseconds)

    def url(self, path: str) -> str:
        """A URL that names the file's source and content, and holds no secret."""
        name, position = self._find(path)
        key = "" if position is None else f"~{self._key(position)}"
        return f"stager://{self._url_root}{key}/{name}"

    @functools.cached_property
    def _url_root(self) -> str:
        root = self._files.source.dataset
        if root is None or self._files.source.is_labels:
            return "@" + quote(root or self._source, safe="")
        return root

    def glob(self, path: str, maxdepth: int | None = None, **kwargs: Any) -> Any:
        found = super().glob(path, maxdepth, **kwargs)
        if not isinstance(found, dict) or _HUGGING_FACE not in _callers():
            return found
        return {self._keyed(name, info): info for name, info in found.items()}

    def _keyed(self, path: str, info: Info) -> str:
        if info["type"] != "file":
            return path
        return f"{self._root}~{info['ukey']}/{self._find(path)[0]}"

    def info(self, path: str, **_: Any) -> Info:
        return self._describe(self._strip_protocol(path), self._find(path)[1])

    def ls(self, path: str, detail: bool = True, **_: Any) -> list[Info] | list[str]:
        found = [self.info(path)]
        if found[0]["type"] == "directory":
            folder = found[0]["name"]
            prefix = f"{folder}/" if folder else ""
            children = self._files.index.list_folder(self._find(path)[0])
            found = [self._describe(prefix + name, position) for name, position in children]
        return found if detail else [info["name"] for info in found]

    def _describe(self, path: str, position: int | None) -> Info:
        if position is None:
            return {"name": path, "size": 0, "type": "directory"}
        entry, key = self._files.index[position], self._key(position)
        etag = entry.etag or key
        return {"name": path, "size": entry.size, "type": "file", "etag": etag, "ukey": key}

    def _span(self, path: str, start: int | None = None, end: int | None = None) -> Span:
        index, (_, position) = self._files.index, self._find(path)
        if position is None:
            raise _error(errno.EISDIR, self._strip_protocol(path))
        wanted = range(index.size(position) or 0)[start:end]
        return Span(position, wanted.start, len(wanted))

    def cat_file(
        self, path: str, start: int | None = None, end: int | None = None, **_: Any
    ) -> bytes:
        return self._files.read(self._span(path, start, end))

    def cat_ranges(
        self,
        paths: Sequence[str],
        starts: Bounds,
        ends: Bounds,
        max_gap: int | None = None,
        on_error: str = "return",
        **_: Any,
    ) -> list[Outcome]:
        """All are fetched together. Ranges in one block share a request, whatever `max_gap` is."""
        bounds = (at if isinstance(at, Sequence) else [at] * len(paths) for at in (starts, ends))
        asked: list[Span | OSError] = []
        for path, start, end in zip(paths, *bounds, strict=True):
            try:
                asked.append(self._span(path, start, end))
            except OSError as error:
                asked.append(error)
        read = iter(self._files.try_read([span for span in asked if isinstance(span, Span)]))
        outcomes = [next(read) if isinstance(span, Span) else span for span in asked]
        return list(map(or_raise, outcomes)) if on_error == "raise" else outcomes

    def cat(
        self, path: str | list[str], recursive: bool = False, on_error: str = "raise", **kwargs: Any
    ) -> bytes | dict[str, Outcome]:
        paths = self.expand_path(path, recursive=recursive)
        start, end = kwargs.get("start"), kwargs.get("end")
        if not isinstance(path, list) and paths == [self._strip_protocol(path)]:
            return self.cat_file(paths[0], start, end)
        paths = [name for name in paths if not self.isdir(name)]
        outcomes = zip(paths, self.cat_ranges(paths, start, end, on_error=on_error), strict=True)
        return {name: got for name, got in outcomes if on_error != "omit" or isinstance(got, bytes)}

    def get(self, rpath: Any, lpath: Any, *args: Any, **kwargs: Any) -> None:
        """fsspec misplaces the copy of a top-level name, unless a slash comes before it."""
        super().get(rpath, lpath, *args, **kwargs, rooted=True)

    def get_file(self, rpath: str, lpath: Any = None, *args: Any, **kwargs: Any) -> None:
        """A copy gets its name only once it is whole."""
        is_file = isinstance(lpath, str | os.PathLike) and not self.isdir(rpath)
        if not is_file or (os.path.exists(lpath) and not os.path.isfile(lpath)):
            return super().get_file(rpath, lpath, *args, **kwargs)  # type: ignore[no-any-return]
        os.makedirs(os.path.dirname(target := os.path.realpath(lpath)), exist_ok=True)
        with atomic_write(target, temporary=temporary_beside(target), flush=False) as file:
            super().get_file(rpath, file, *args, **kwargs)

    def expand_path(self, path: Any, *args: Any, rooted: bool = False, **kwargs: Any) -> list[str]:
        """A file's own name, such as `a[1].jpg`, is no glob."""
        given = [path] if isinstance(path, str | os.PathLike) else list(path)
        is_file = {each: self.isfile(each) for each in given}
        paths = [self._strip_protocol(each) for each in given if is_file[each]]
        if rest := [each for each in given if not is_file[each]]:
            try:
                paths += super().expand_path(rest, *args, **kwargs)
            except FileNotFoundError as error:
                if not paths:
                    raise FileNotFoundError(hide_signatures(str(error))) from None
        paths = sorted(set(paths))
        return [f"/{path}" for path in paths] if rooted else paths

    def _open(
        self,
        path: str,
        mode: str = "rb",
        block_size: int | None = None,
        autocommit: bool = True,
        **kwargs: Any,
    ) -> "_BufferedFile":
        if mode != "rb":
            self._refuse(path)
        span = self._span(path)
        _, key = _without_key(self._strip_protocol(path).partition("/")[0])
        if key is None and not _callers().isdisjoint((_HUGGING_FACE, _FSSPEC_CACHES)):
            raise UsageError(
                "A cache would keep this file under a URL that does not name its content, and use "
                "it for other data. stager:// has a cache of its own, so it needs no simplecache, "
                "filecache or blockcache. Or leave out `source`, and after the :: write "
                + self.url(path)
            )
        options = kwargs | {"size": span.length}
        file = _BufferedFile(self, path, mode, block_size or self.blocksize, **options)
        file.position = span.position
        return file

    def _refuse(self, path: object = None, *_: object, **__: object) -> NoReturn:
        raise PermissionError(errno.EROFS, "stager:// is read-only", hide_signatures(str(path)))

    mkdir = makedirs = rmdir = rm = rm_file = mv = copy = cp_file = put = put_file = _refuse


class _BufferedFile(AbstractBufferedFile):  # type: ignore[misc]
    position: int

    def _fetch_range(self, start: int, end: int) -> bytes:
        files: Files = self.fs._files
        return files.read(Span(self.position, start, end - start))


def _callers() -> set[object]:
    """The modules on the call stack."""
    return {frame.f_globals.get("__name__") for frame, _ in traceback.walk_stack(None)}


def _without_credentials(arguments: dict[str, Any]) -> dict[str, Any]:
    """What names the account stays, so that az:// cannot come to mean another."""

    def public(value: Any) -> Any:
        if isinstance(value, Mapping):
            return {k: public(v) for k, v in value.items() if not _SECRET_NAME.search(k)}
        if isinstance(value, list):
            return [public(each) if isinstance(each, str) else each for each in value]
        if isinstance(value, str):
            return redact(re.sub(r"(?i)\b(AccountKey|SharedAccessSignature)=[^;]*;?", "", value))
        return value

    return arguments | {key: public(arguments[key]) for key in _PLACES if key in arguments}


def _without_key(first: str) -> tuple[str, str | None]:
    keyed = _KEYED.fullmatch(first)
    return (keyed[1], keyed[2]) if keyed else (first, None)


def _error(code: int, path: str) -> OSError:
    return OSError(code, os.strerror(code), hide_signatures(path))


@functools.lru_cache(maxsize=4)
def _restore(pickled: bytes) -> StagerFileSystem:
    """Ray and Dask send the filesystem with every task. Their workers keep its connections."""
    kind, state = pickle.loads(pickled)
    restored: StagerFileSystem = object.__new__(kind)
    AbstractFileSystem.__init__(restored)
    for name, value in state.items():
        setattr(restored, name, value)
    restored.storage_args, restored.storage_options = (), {}
    return restored
