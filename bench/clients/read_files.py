"""Read the files of a list from a folder, as loader workers do, and print the seconds it took."""

import os
import sys
import time


def read_all(folder: str, names: list[str]) -> int:
    total = 0
    for name in names:
        with open(f"{folder}/{name}", "rb") as file:
            while chunk := file.read(1 << 20):
                total += len(chunk)
    return total


def main(folder: str, list_file: str, readers: int, size: int) -> None:
    with open(list_file) as file:
        names = file.read().split()
    started = time.perf_counter()
    for reader in range(readers):
        if not os.fork():
            share = names[reader::readers]
            os._exit(read_all(folder, share) != size * len(share))
    statuses = [os.wait()[1] for _ in range(readers)]
    if any(statuses):
        sys.exit("a reader failed, or got too few bytes")
    print(time.perf_counter() - started)


if __name__ == "__main__":
    main(sys.argv[1], sys.argv[2], int(sys.argv[3]), int(sys.argv[4]))
