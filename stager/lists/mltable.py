"""The `paths:` of an AzureML MLTable file."""

import re
from collections.abc import Iterator

import yaml

from stager.errors import UsageError
from stager.lists import limits
from stager.lists.names import URL, ListBase, Pattern, relative, shown, to_entry
from stager.lists.text import ListBytes
from stager.manifests import globs
from stager.manifests.entry import Entry

_MAX_DEPTH = 32
_KINDS = ("file", "folder", "pattern")
# These parse the files or reshape their columns. Any other step may change which files are meant.
_HARMLESS = (
    r"read_(delimited|parquet|json_lines)|(drop|keep)_columns|convert_column_types"
    r"|extract_columns_from_partition_format"
)


class _TextStream:
    """Blocks of text as the file that the YAML parser expects."""

    def __init__(self, texts: Iterator[str]) -> None:
        self._texts = filter(None, texts)
        self.unparsed = 0  # characters read since the parser last found something

    def read(self, size: int = -1) -> str:
        if self.unparsed > limits.MAX_LINE:
            raise UsageError(
                f"it has a value longer than {limits.MAX_LINE:,} characters. Check its quotes."
            )
        text = next(self._texts, "")
        self.unparsed += len(text)
        return text


def read_mltable(content: ListBytes, base: ListBase) -> Iterator[Entry | Pattern]:
    try:
        _check_transformations(_events(content.texts()))
        for kind, path, row in _paths(_events(content.texts(last=True))):
            if kind == "file" or not path:
                yield to_entry(path, row, base)
            else:
                yield _pattern(kind, path, row, base)
    except (yaml.YAMLError, UnicodeError) as error:
        # The parser's own message quotes the line, which may hold a SAS.
        mark = getattr(error, "problem_mark", None)
        place = f"line {mark.line + 1}" if mark else "it"
        raise UsageError(f"{place} is not valid YAML. Check its indents and quotes.") from None


def _events(texts: Iterator[str]) -> Iterator[tuple[int, yaml.Event]]:
    """Events with their depth. Unlike a loaded document, they stream and leave `007` as text."""
    depth = 0
    loader = getattr(yaml, "CBaseLoader", yaml.BaseLoader)
    stream = _TextStream(texts)
    for event in yaml.parse(stream, loader):
        stream.unparsed = 0
        depth -= isinstance(event, yaml.CollectionEndEvent)
        yield depth, event
        depth += isinstance(event, yaml.CollectionStartEvent)
        if depth > _MAX_DEPTH:
            raise UsageError(f"line {_line(event)} is nested too deeply for an MLTable file.")


def _check_transformations(events: Iterator[tuple[int, yaml.Event]]) -> None:
    """Before any file is named, though they stand below the paths."""
    section, is_step = None, False
    for depth, event in events:
        if (text := _scalar(event)) is None:
            is_step = depth == 2 and isinstance(event, yaml.MappingStartEvent)
        elif depth == 1:
            section = text
        elif section == "transformations" and text:
            # A stream_info column holds the names of further files.
            is_choice = (is_step or depth == 2) and not re.fullmatch(_HARMLESS, text)
            if is_choice or text == "stream_info":
                raise UsageError(
                    f"{shown(text)} on line {_line(event)} changes which files are meant, and "
                    "stager applies no transformations. Remove it, and choose the files with "
                    "--take, --sample or --include, or give --files the table that names them."
                )
            is_step = False


def _paths(events: Iterator[tuple[int, yaml.Event]]) -> Iterator[tuple[str, str, int]]:
    found = False
    nodes = 0  # under the top mapping, where keys and values take turns
    for depth, event in events:
        if depth != 1 or not isinstance(event, yaml.NodeEvent):
            continue
        nodes += 1
        if nodes % 2 and _scalar(event) == "paths":
            found = True
            nodes += 1
            yield from _items(events)
    if not found:
        raise UsageError("it is YAML without the `paths:` list of an MLTable file. Add one.")


def _items(events: Iterator[tuple[int, yaml.Event]]) -> Iterator[tuple[str, str, int]]:
    _, event = next(events)
    if not isinstance(event, yaml.SequenceStartEvent):
        raise _unexpected(event)
    for _, event in events:
        if isinstance(event, yaml.SequenceEndEvent):
            return
        if not isinstance(event, yaml.MappingStartEvent):
            raise _unexpected(event)
        while not isinstance(key := next(events)[1], yaml.MappingEndEvent):
            kind, path = _scalar(key), _scalar(next(events)[1])
            if kind not in _KINDS or path is None:
                raise _unexpected(key)
            yield kind, path, _line(key)


def _scalar(event: yaml.Event) -> str | None:
    return event.value if isinstance(event, yaml.ScalarEvent) else None


def _line(event: yaml.Event) -> int:
    return event.start_mark.line + 1 if event.start_mark else 1


def _unexpected(event: yaml.Event) -> UsageError:
    return UsageError(
        f"line {_line(event)} is not what `paths:` holds. "
        "Write each item as `- file: NAME`, `- folder: NAME` or `- pattern: GLOB`."
    )


def _pattern(kind: str, path: str, row: int, base: ListBase) -> Entry | Pattern:
    path = re.split(r"\?(?=\w+=)", path)[0]  # a SAS, where any other `?` is a wildcard
    if kind == "folder":
        folder, rest = path.rstrip("/\\") + "/", "**"
    elif URL.match(path):
        cut = re.split(r"[*?\[]", path)[0].rfind("/") + 1
        folder, rest = path[:cut], path[cut:]
    else:
        folder, rest = "", relative(path)
    # A name inside the folder has a place under SOURCE even where the folder is SOURCE itself.
    inside = to_entry(folder + "_", row, base)
    if inside.problem:
        return inside._replace(path=to_entry(path, row, ListBase()).path)
    return Pattern(globs.escape(inside.path[:-1]) + rest, row)
