"""What a folder shows to those who read it or wait for it."""

import stager as library


def listed(source, **options):
    return sorted(file.path for file in library.ls(source, recursive=True, **options))


def is_ready(dest, **options):
    try:
        return bool(library.wait(dest, timeout=0, **options))
    except library.StagerError:
        return False
