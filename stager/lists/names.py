"""Turns names, as people write them, into entries, and finds the folders among them."""

import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import chain, pairwise, repeat
from operator import itemgetter
from typing import NamedTuple
from urllib.parse import unquote

from stager.errors import UsageError
from stager.lists import limits
from stager.lists.content import ENCODING_ADVICE, UNDECODED
from stager.redaction import ACCOUNT_KEY, SECRET
from stager.selection import globs
from stager.selection.entry import Entry
from stager.selection.scratch import ScratchTable

URL = re.compile(r"[A-Za-z][A-Za-z0-9+.-]+://")
_LEAD = re.compile(r"/?(?:\./+)*")
_ODD_ENDS = re.compile(r"\n(?:[./\s]|(?<=/\n))")  # of names joined by line feeds
_FROM_SECRET_ON = rf"(?is)(\?|\bsig=|{SECRET}).*"
SAS = re.compile(r"(?i)(?:[?&]|%26|%3F|[?&][^?&]*;|amp%3B|\\u0026)sig(?:=|%3D|\\u003d)")
_PASSWORD = r"(?<=://)[^/@:]*:[^/@]*@"
_LABEL_STUDIO = "azure-blob://"
NO_NAME = "the row has no name"
OUTSIDE = "the URL is outside SOURCE; if SOURCE has a copy, take its start off with --strip-prefix"
_FOLDERS_IN_MEMORY = 20_000


def _nowhere(_url: str) -> None:
    return None


@dataclass(frozen=True)
class ListBase:
    """What the names of a list are relative to. A report holds it, so it must pickle."""

    container: str = ""  # "" for sources that are not Blob
    prefix: str = ""  # "" or ends with "/"
    # Gives a full URL's decoded name relative to SOURCE, or None if it is outside SOURCE.
    locate: Callable[[str], str | None] = _nowhere
    strip_prefix: str = ""  # a folder or URL that the names begin with, and the blobs' do not


class Pattern(NamedTuple):
    """Files that only a listing can name: an MLTable's `folder:` or `pattern:`, or a folder row."""

    glob: str  # relative to SOURCE; `*` and `?` stay within a segment, `**` crosses them
    row: int
    must_be_empty: bool = False  # a folder row, none of whose files the list names

    def refusal(self, file: str) -> UsageError:
        return UsageError(
            f"Row {self.row} of the list is a folder, but the list does not name its files, such "
            f"as {shown(file)}. List every file, as `stager ls -r` does, or remove the folder's "
            "row. To choose whole folders, use --include 'FOLDER/**' without --files."
        )


def without_secrets(text: str) -> str:
    return re.sub(f"{_PASSWORD}|{ACCOUNT_KEY}", "", re.sub(_FROM_SECRET_ON, "", text))


def shown(cell: str) -> str:
    """A user's cell as a message may quote it."""
    text = without_secrets(cell[:2000]).replace(UNDECODED, "\ufffd")
    return repr(text if len(text) <= 60 else text[:57] + "...")


def check_decoded(cell: object, number: int) -> None:
    if isinstance(cell, dict | list):
        for item in cell.values() if isinstance(cell, dict) else cell:
            check_decoded(item, number)
    elif isinstance(cell, str) and UNDECODED in cell:
        raise UsageError(f"{shown(cell)} in row {number} does not decode. {ENCODING_ADVICE}")


def relative(name: str) -> str:
    """`cam1\\x.jpg`, `/cam1/x.jpg` and `./cam1/x.jpg` as `cam1/x.jpg`."""
    name = name.replace("\\", "/")
    return _LEAD.sub("", name, count=1) if name.startswith(("/", "./")) else name


def unnamed(row: int, problem: str = NO_NAME) -> Entry:
    """Stands for a row that gives no usable name, so that it is reported."""
    return Entry(f"(row {row})", row=row, problem=problem)


def to_entry(name: str, row: int, base: ListBase, *, exact: bool = False) -> Entry:
    """`exact` is for names that a program took from storage, where `/a` is not `a`."""
    if len(name) > limits.MAX_NAME:
        return unnamed(row, f"the name is longer than {limits.MAX_NAME:,} characters")
    if not _is_unicode(name):
        return unnamed(row, f"the name {shown(name)} is not valid Unicode")
    if base.strip_prefix and not exact:
        folder = relative(base.strip_prefix).rstrip("/") + "/"
        if (whole := relative(name)).startswith(folder) and (rest := whole[len(folder) :]):
            is_url = folder.startswith(("http://", "https://"))
            name = unquote(rest.partition("?")[0]) if is_url else rest
    if URL.match(name):
        return _located(name, row, base)
    if SAS.search(name):
        problem = "the name holds a SAS but is not a full URL"
        return Entry(without_secrets(name) or f"(row {row})", row=row, problem=problem)
    if "==" in name and re.search(ACCOUNT_KEY, name):
        return unnamed(row, "the name holds an account key; is this file the list?")
    path = name if exact else relative(name)
    return Entry(path, row=row) if path else unnamed(row)


def plain_entries(names: Sequence[str], rows: Sequence[int], base: ListBase) -> list[Entry] | None:
    """`to_entry` for many names, or None if some may be blank, folders or failures.

    A few scans of them all spare most lists any work per name.
    """
    text = "\n" + "\n".join(names) + "\n"
    if not _is_unicode(text) or max(map(len, names), default=0) > limits.MAX_NAME:
        return None
    # One character is found far faster than several.
    has_secret = "=" in text and ("sig=" in text or "==" in text)
    has_secret = has_secret or ("%" in text and "sig%3" in text)
    has_secret = has_secret or ("\\" in text and "sig\\" in text)
    if base.strip_prefix or (":" in text and "://" in text) or has_secret:
        entries = list(map(to_entry, names, rows, repeat(base)))
        is_odd = any(entry.problem or entry.path[-1] == "/" for entry in entries)
        return None if is_odd or not all(map(str.strip, names)) else entries
    if "\\" in text or _ODD_ENDS.search(text):
        names = list(map(relative, names))
        if not all(map(str.strip, names)) or any(name[-1] == "/" for name in names):
            return None
    fields = (names if f == "path" else rows if f == "row" else repeat(None) for f in Entry._fields)
    # Entry's own constructor is Python code, and would double the cost of a name.
    return list(map(tuple.__new__, repeat(Entry), zip(*fields, strict=False)))


def _located(url: str, row: int, base: ListBase) -> Entry:
    try:
        path = base.locate(url)
        if url.startswith(_LABEL_STUDIO) and base.container:  # it names no account
            root = f"{_LABEL_STUDIO}{base.container}/{base.prefix}"
            path = url[len(root) :] if url.startswith(root) and "sig=" not in url else None
    except (ValueError, UsageError):
        path = None
    if path:
        return Entry(path, row=row)
    problem = OUTSIDE if path is None else "the URL names no file"
    name = without_secrets(url)
    if "?" in url and not SAS.search(url):  # the hidden query may be all that tells rows apart
        name = f"(row {row}) {name}"  # in front, so that globs still see its extension
    return Entry(name, row=row, problem=problem)


def _is_unicode(text: str) -> bool:
    try:
        return text.isascii() or bool(text.encode())
    except UnicodeEncodeError:
        return False


class Folders:
    """Finds the folder rows that stand for files which the list does not name.

    A recursive listing has each folder beside its files, and loses nothing when the folder's row
    is left out. A listing of one level has only the row. So has an empty folder, which only the
    source can tell apart.
    """

    def __init__(self) -> None:
        self._parents: set[str] = set()  # of the files
        self._rows: list[tuple[str, int]] = []
        self._table = ScratchTable(2)
        self._has_rows = False

    def add_files(self, paths: Iterable[str]) -> None:
        self._parents.update(map(itemgetter(0), map(str.rpartition, paths, repeat("/"))))
        if len(self._parents) > _FOLDERS_IN_MEMORY:
            self._spill()

    def add_folder(self, path: str, row: int) -> None:
        self._rows.append((path, row))
        self._has_rows = True
        if len(self._rows) > _FOLDERS_IN_MEMORY:
            self._spill()

    def without_files(self) -> Iterator[Pattern]:
        """Call once, at the end of the lists."""
        if self._has_rows:
            # In sorted order, whatever lies in a folder comes straight after the folder.
            items = chain(chain.from_iterable(self._spill().by_key()), [("", 0)])
            for (path, row), (following, _) in pairwise(items):
                if row and not following.startswith(path):
                    yield Pattern(globs.escape(path) + "**", row, must_be_empty=True)

    def close(self) -> None:
        self._table.close()

    def _spill(self) -> ScratchTable:
        self._table.add(chain(self._rows, ((f"{parent}/_", 0) for parent in self._parents)))
        self._rows, self._parents = [], set()
        return self._table
