"""Where the content of a DEST lies that `--switch` has made a symlink.

`models` points to `.stager-switch-models/4`. Number 3 is the content before it, and 5 is being
filled. The folder that holds them has the lock and the status of the runs.
"""

import os

from stager.files import SWITCH_PREFIX


def link_of(dest: str) -> str:
    """The place of the link. The user's own links to it are followed, to stay on their disk."""
    real = os.path.realpath(dest)
    above, home = os.path.split(os.path.dirname(real))
    if home.startswith(SWITCH_PREFIX) and os.path.islink(os.path.abspath(dest)):
        return os.path.join(above, home.removeprefix(SWITCH_PREFIX))
    return real


def home_of(dest: str) -> str:
    above, name = os.path.split(link_of(dest))
    return os.path.join(above, SWITCH_PREFIX + name)


def is_switched(dest: str) -> bool:
    return os.path.islink(link_of(dest))
