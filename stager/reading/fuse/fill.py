"""`--fill`: every file in the cache, and a plain folder of them that can replace the mount."""

import os
from collections import Counter
from collections.abc import Callable, Sequence

from stager.cache.copying import NEW_FILE, READ_ONLY
from stager.cache.space import View
from stager.formats import MOUNT_ATTRIBUTE
from stager.reading.fill import Fill
from stager.reading.fuse import mount_table
from stager.reading.fuse.inodes import MODE
from stager.reading.reader import Reader
from stager.storage.base import Cause
from stager.threads import in_thread

_ROUNDS = 3
_WORTH_ANOTHER_TRY = (None, Cause.CHECKSUM)


def try_binding(view: View) -> None:
    """Raise if the view could not be bound, before any file is copied into it."""
    os.setxattr(view.path, MOUNT_ATTRIBUTE, b"")
    with mount_table.mounted_briefly("tmpfs"):  # it takes the same privilege
        pass


async def fill_view(
    fill: Fill,
    reader: Reader,
    view: View | None,
    time_ns: Callable[[int], int],
    *,
    hard_links: bool = False,
) -> int:
    """Returns how many files are lacking. The view is made only once the cache has them all."""

    def is_worth_another_try(position: int) -> bool:
        error = reader.failures.by_position.get(position)
        return (error.cause if error else None) in _WORTH_ANOTHER_TRY

    unplaced = wanted = lacking = reader.index.stored_positions
    for _ in range(_ROUNDS):
        await fill.run(wanted)
        lacking = await in_thread(_not_cached, reader, unplaced)
        if view is not None and not lacking:
            unplaced = lacking = await in_thread(
                _place, reader, unplaced, view, time_ns, hard_links
            )
        if not (wanted := list(filter(is_worth_another_try, lacking))):
            break
    fill.files = len(reader.index) - len(lacking)
    return len(lacking)


def _not_cached(reader: Reader, positions: Sequence[int]) -> list[int]:
    def is_cached(position: int) -> bool:
        if (size := reader.index.size(position)) is None or position in reader.checks.corrupt:
            return False
        return not size or reader.cache.has(reader.blocks.file(position).key)

    return [position for position in positions if not is_cached(position)]


def _place(
    reader: Reader,
    positions: Sequence[int],
    view: View,
    time_ns: Callable[[int], int],
    hard_links: bool,
) -> list[int]:
    """Copy the files, or move them where two copies do not fit. Returns those that are damaged."""
    cache, damaged, made = reader.cache, [], {""}
    size = sum(cache.space.cost(reader.index.size(position) or 0) for position in positions)
    moves = not hard_links and size > cache.space.room
    # Equal files of a published dataset share a blob, which must stay until the last is placed.
    users = Counter(reader.blocks.file(position).key.name for position in positions if moves)
    if not hard_links:
        view.grow(size)
        cache.space.release(-size)

    def make_folders(path: str) -> None:
        if (parent := path.rpartition("/")[0]) not in made:
            make_folders(parent)
            os.makedirs(f"{view.path}/{parent}", exist_ok=True)
            os.chmod(parent, MODE, dir_fd=top)  # whatever the umask, for --allow-other
            made.add(parent)

    top = os.open(view.path, os.O_RDONLY | os.O_DIRECTORY)
    try:
        for position in positions:
            _, entry, key = reader.blocks.file(position)
            make_folders(entry.path)
            if not key.size:
                os.close(os.open(entry.path, NEW_FILE, dir_fd=top))
                is_placed = True
            elif moves and users[key.name] == 1:
                is_placed = cache.move_out(key, entry.path, top)
            else:
                is_placed = cache.copy_out(key, entry.path, top, hard_link=hard_links)
                if moves:
                    users[key.name] -= 1
            if not is_placed:
                damaged.append(position)
            elif hard_links:  # other folders may have the same file, so its time stays
                os.chmod(entry.path, READ_ONLY, dir_fd=top)
            else:
                os.chmod(entry.path, MODE, dir_fd=top)
                os.utime(entry.path, ns=(time_ns(position),) * 2, dir_fd=top)
    finally:
        os.close(top)
    return damaged
