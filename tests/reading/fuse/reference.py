"""Random trees, and random use of a mount that must go just as in a plain folder.

The comparison is a process of its own: a page fault keeps Python's lock, which the simulator needs.
"""

import contextlib
import mmap
import os
import random
import stat
import subprocess
import sys
from pathlib import Path

KIB = 1024
SIZES = [0, 1, 4095, 4096, 4097, 128 * KIB + 1, 512 * KIB, 2048 * KIB, 2048 * KIB + 1, 3333 * KIB]
ODDS = [6, 6, 6, 6, 6, 3, 1, 1, 1, 1]


def random_path(chance):
    """From a tiny alphabet around "/", so that names collide and begin with each other."""
    parts = ["".join(chance.choices("a.0-é", k=chance.randint(1, 2))) for _ in range(4)]
    return "/".join([part for part in parts if part.strip(".")][: chance.randint(1, 4)] or ["a"])


def plant(plain, seed):
    """Returns the files that it wrote."""
    chance, files = random.Random(seed), {}
    sizes = {random_path(chance): chance.choices(SIZES, ODDS)[0] for _ in range(80)}
    sizes |= {f"wide/{'n' * chance.randint(0, 250)}{n}": n % 3 for n in range(200)}
    sizes |= {"deep/" * 100 + "end": 7, "large": SIZES[-1]}
    for name, size in sizes.items():
        with contextlib.suppress(FileExistsError, NotADirectoryError, IsADirectoryError):
            (plain / name).parent.mkdir(parents=True, exist_ok=True)
            (plain / name).write_bytes(data := chance.randbytes(size))
            files[name] = data
    return files


def listing(top):
    found = {}
    for folder, folders, files in os.walk(top):
        found[os.path.relpath(folder, top)] = sorted(folders), sorted(files)
        with os.scandir(folder) as items:
            assert all(item.inode() == item.stat().st_ino for item in items)
    return found


def describe(path, _):
    status = os.stat(path)
    return "folder" if stat.S_ISDIR(status.st_mode) else status.st_size


def list_names(path, _):
    return sorted(os.listdir(path))


def seek_and_read(path, chance):
    seen = []
    with open(path, "rb", buffering=chance.choice([0, -1])) as file:
        size = file.seek(0, os.SEEK_END)
        for _ in range(4):
            file.seek(chance.randint(0, size + 2))
            seen += file.read(chance.choice([1, 5000, 700 * KIB])), file.tell()
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
    return seen


def map_and_touch(path, chance):
    with open(path, "rb") as file, mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ) as pages:
        return [pages[at : at + 9000] for at in chance.choices(range(len(pages)), k=4)]


def outcome(action, path, seed):
    try:
        return action(path, random.Random(seed))
    except (OSError, ValueError) as error:  # an empty file cannot be mapped
        return type(error)


def command(mount, plain, seed):
    return [sys.executable, __file__, str(mount), str(plain), str(seed)]


def compare(mount, plain, seed):
    subprocess.run(command(mount, plain, seed), check=True)


def _compare(mount, plain, seed):
    chance = random.Random(seed)
    files = sorted(str(path.relative_to(plain)) for path in plain.rglob("*") if path.is_file())
    larger = [name for name in files if (plain / name).stat().st_size > 2]
    for turn in range(600):  # before any listing, so that the kernel must look each name up
        name = chance.choice([random_path(chance), chance.choice(files), chance.choice(larger)])
        action = chance.choice([describe, list_names, seek_and_read, map_and_touch])
        ours, theirs = (outcome(action, top / name, turn) for top in (mount, plain))
        assert ours == theirs, (action.__name__, name)
    assert listing(mount) == listing(plain)
    for name in files:
        assert (mount / name).read_bytes() == (plain / name).read_bytes(), name


if __name__ == "__main__":
    _compare(Path(sys.argv[1]), Path(sys.argv[2]), int(sys.argv[3]))
