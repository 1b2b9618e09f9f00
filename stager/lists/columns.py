"""Which column of a table holds the names, judged by its heading and its first cells."""

import re
from collections.abc import Sequence

from stager.errors import UsageError
from stager.lists.content import ENCODING_ADVICE, UNDECODED
from stager.lists.names import ListBase, shown, to_entry
from stager.lists.query import position
from stager.lists.rows import Column

# Patterns are compiled on first use: a plain list needs few of them.
_WORD = r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])"
# No digits: `file1` and `image_001` are themselves names.
_HEADING = r"([^\W\d]|[ #:*()-]){1,48}|(?i:(file|image|blob)\.(path|name|url))"
_PATH_WORDS = (
    r"(.* )?((file|blob|image|img|rel|full)?(path|url|uri)|file|blob|fname|(file|blob) ?name)s?"
    r"|source ref|(object|blob) key|dateiname|datei|pfad|fichier|chemin|archivo|ruta"
)
_MEDIA_WORDS = (
    r"(image|img|photo|picture|video|audio|frame|mask|document|object)s?( ?name)?"
    r"|names?|full ?name|key|location|src|(url|uri) [a-z]+"
)
# Headings that mean the row's own file. `mask_path` is not among them.
_OWN_PATH = (
    r"((file|blob|image|img|audio|video|object|rel|relative|full|abs|absolute) ?)*"
    r"(path|url|uri|key)|full ?name|location"
)
_MAIN = r"(image|img|photo|picture|video|audio)( id| name| path)?"
_COMPANION = r"\b(mask|depth|seg|segmentation|label|annotation|thumbnail|conditioning)s?\b"
_OWN_NAME = r"(file|blob|image|img|audio|video|base|f)? ?(name|file|file ?name)?"
_EXTENSION = r"[^@]\.([A-Za-z][A-Za-z0-9]{0,10}|7z|3gp)(\?\S*)?$"
DATA_EXTENSION = (
    r"\.(?i:jpe?g|png|gif|bmp|tiff?|webp|heic|exr|dng|dcm|nii|svs|mp[34]|avi|mov|mkv|webm|wav"
    r"|flac|ogg|txt|[ct]sv|jsonl?|xml|ya?ml|pdf|parquet|np[yz]|pth?|pkl|h5|hdf5|bin|dat|mat|nc"
    r"|tfrecords?|safetensors|ply|pcd|la[sz]|tar|t?gz|zip|zst|opus|m4a|sph|jp2)"
)
_DATA_FILE = DATA_EXTENSION + r"(\?\S*)?$"
_NESTED = r"[^\W\d_][^/\\]*[/\\]|[/\\][^/\\]*[^\W\d_]"  # a slash and a letter: not a date
_TAIL = 300  # of a cell is enough to judge it; a SAS is shorter


def key(column: Column) -> str:
    """A nested column is judged by the last part of its heading that is not a `*`."""
    if says_path(column.heading):
        return column.heading
    return column.heading.removesuffix(".*").rpartition(".")[2]


def _words(heading: str) -> str:
    if not re.fullmatch(_HEADING, heading):
        return ""
    return " ".join(re.findall(_WORD, re.sub(r"\(.*\)", "", heading))).lower()


def says_path(heading: str) -> bool:
    """Whether a heading can only mean file names: `path`, `File Name`, `image_url`."""
    return re.fullmatch(_PATH_WORDS, _words(heading)) is not None


def suggests_path(heading: str) -> bool:
    """Also headings that often do: `name`, `image`."""
    return says_path(heading) or re.fullmatch(_MEDIA_WORDS, _words(heading)) is not None


def has_extension(cell: str) -> bool:
    return _found(_EXTENSION, cell) and not says_path(cell)


def is_data_file(cell: str) -> bool:
    """Stricter than `has_extension`, which `J.Smith` and `example.com` pass."""
    return _found(_DATA_FILE, cell)


def are_alike(cell: str, other: str) -> bool:
    """Whether two cells are files of one kind, or identifiers of one shape, like `LJ01-7`."""
    cell, other = cell.strip()[-_TAIL:], other.strip()[-_TAIL:]
    if has_extension(cell):
        return has_extension(other) and cell.rpartition(".")[2] == other.rpartition(".")[2]
    shape = _shape(cell)
    return "0" in shape and "a" in shape and shape == _shape(other)


def _shape(cell: str) -> str:
    return re.sub(r"\d+", "0", re.sub(r"[^\W\d]+", "a", cell))


def _found(pattern: str, cell: str) -> bool:
    return re.search(pattern, cell.partition("?s")[0][-_TAIL:].strip()) is not None


def _mostly(pattern: str, cells: Sequence[str]) -> bool:
    filled = [cell for cell in cells if cell]
    return bool(filled) and 2 * sum(_found(pattern, cell) for cell in filled) >= len(filled)


def holds_files(cells: Sequence[str]) -> bool:
    return _mostly(_EXTENSION, cells)


def same_heading(heading: str, column: str) -> bool:
    return heading.strip().casefold() == column.strip().casefold()


def asked_for(columns: Sequence[Column], name: str) -> Column | None:
    if (index := position(name)) is not None:
        return columns[index] if index < len(columns) else None
    found = [column for column in columns if column.heading == name]
    found = found or [column for column in columns if same_heading(column.heading, name)]
    if len(found) > 1:
        raise refusal(f"it has several columns {shown(name)}", columns)
    return found[0] if found else None


def choose(columns: Sequence[Column], base: ListBase) -> Column:
    """The one column that can hold the names."""
    if len(columns) == 1:
        return columns[0]
    found = candidates(columns, base)
    if len(found) == 1:
        return found[0]
    if not found:
        raise refusal("no column of names is clear", columns)
    every = " A * in a path stands for every key." if "." in found[0].heading else ""
    raise UsageError(
        "several columns could hold the names. Choose one with --column, by heading or number, "
        f"repeat it to take several, or join them with --name: {describe(columns, found)}.{every}"
    )


def refusal(trouble: str, columns: Sequence[Column]) -> UsageError:
    starts = (text for column in columns for text in (column.heading, *column.cells[:1]))
    if any(UNDECODED in text for text in starts):
        trouble = f"its first row does not decode. {ENCODING_ADVICE} As read, {trouble}"
    return UsageError(
        f"{trouble}. Choose one with --column, by heading or number, or build names with "
        f"--name: {describe(columns, columns)}."
    )


def describe(columns: Sequence[Column], chosen: Sequence[Column]) -> str:
    parts = []
    for column in chosen[:40]:
        example = next(filter(None, column.cells), "")
        words = [
            str(columns.index(column) + 1),
            column.heading and shown(column.heading),
            example and f"(such as {shown(example)})",
        ]
        parts.append(" ".join(filter(None, words)))
    if len(chosen) > len(parts):
        parts.append(f"and {len(chosen) - len(parts)} more")
    return ", ".join(parts)


def candidates(columns: Sequence[Column], base: ListBase) -> list[Column]:
    """The columns with the best kind of evidence, less those that say nothing of their own."""
    found = evident(columns) or _possible(columns)
    if len(found) == 1 and re.search(_COMPANION, _subject(found[0])):
        # The images themselves may be given by identifiers, or be blank so far.
        mains = [column for column in columns if re.fullmatch(_MAIN, _subject(column))]
        return [*mains, *found]
    if not 1 < len(found) <= 40:
        return found
    found = [column for column in found if not is_elsewhere(column, base)] or found
    names = [[to_entry(cell, 0, base).path for cell in column.cells] for column in found]
    # Of columns that agree, an identifier is the least sure to go on naming the files.
    for column, mine in sorted(zip(found, names, strict=True), key=lambda pair: is_id(pair[0])):
        others = zip(found, names, strict=True)
        if all(
            theirs == mine or _stands_for(other, theirs, column, mine) for other, theirs in others
        ):
            return [column]
    return found


def _subject(column: Column) -> str:
    """Hugging Face keeps the name of a `mask` in `mask.path`."""
    return _words(column.heading.removesuffix(".path").rpartition(".")[2])


def evident(columns: Sequence[Column]) -> list[Column]:
    """The columns whose heading or cells can hardly be anything but file names."""
    found = [
        column
        for column in columns
        if _mostly(_DATA_FILE, column.cells)
        or (says_path(key(column)) and any(column.cells))
        or (suggests_path(key(column)) and holds_files(column.cells))
    ]
    if any(says_path(key(column)) for column in found):
        return found
    # A column that says so is likelier to be meant than the others, even if it is blank so far.
    return [column for column in columns if says_path(key(column)) or column in found]


def _possible(columns: Sequence[Column]) -> list[Column]:
    filled = [column for column in columns if any(column.cells)]
    found = [
        column
        for column in filled
        if suggests_path(key(column)) or holds_files(column.cells) or _mostly(_NESTED, column.cells)
    ]
    return found or (filled if len(filled) == 1 else [])


def is_elsewhere(column: Column, base: ListBase) -> bool:
    """Whether the cells are URLs outside SOURCE, as a mirror's or a licence's are."""
    filled = [cell for cell in column.cells if cell]
    return bool(filled) and all(
        "://" in cell and to_entry(cell, 0, base).problem for cell in filled
    )


def is_id(column: Column) -> bool:
    return re.fullmatch(r"(file |image |img |audio |video )?id", _words(key(column))) is not None


def _stands_for(other: Column, theirs: list[str], column: Column, mine: list[str]) -> bool:
    """Whether `other` is only the identifier, or the last segment, of the file in `column`."""
    words, own = _words(key(other)), _words(key(column))
    if not words or not any(column.cells):
        return False
    is_path = re.fullmatch(_OWN_PATH, own) is not None
    if is_id(other):
        return is_path or own in ("file", "file name", "filename")
    is_pair = is_path and re.fullmatch(_OWN_NAME, words) is not None
    return is_pair and theirs == [name.rpartition("/")[2] for name in mine]
