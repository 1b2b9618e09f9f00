"""A mount by a user who is not root, which goes through the setuid program fusermount3."""

import shlex
import subprocess
import sys

import pytest

from tests.harness import ROOT
from tests.reading.fuse import reference

# In a mount table of its own, the user gets the /dev/fuse that distributions give everyone, and a
# folder. The capability only lets it run a Python that may lie in root's home.
_AS_NOBODY = """
set -e
mount -t tmpfs -o mode=1777 tmpfs "$HOME"
mknod -m 666 "$HOME/fuse" c 10 229
mount --bind "$HOME/fuse" /dev/fuse
mount --bind "$HOME" /var/tmp
cd /var/tmp
export HOME=/var/tmp XDG_CACHE_HOME=/var/tmp/cache TMPDIR=/var/tmp
exec setpriv --reuid 65534 --regid 65534 --clear-groups \\
    --inh-caps +dac_read_search --ambient-caps +dac_read_search sh -ec "$0"
"""


@pytest.mark.root
def test_a_user_mounts_reads_and_unmounts(sim, tmp_path):
    (plain := tmp_path / "plain" / "d").mkdir(parents=True)
    (plain / "a.txt").write_text("hello\n")
    sim.put_all({"d/a.txt": b"hello\n", **reference.plant(plain.parent, seed=4)})
    compare = shlex.join(reference.command("photos", plain.parent, seed=4))
    stager = f"PYTHONPATH={shlex.quote(str(ROOT))} {shlex.quote(sys.executable)} -m stager"
    script = f"""
        {stager} mount {shlex.quote(sim.url())} photos --daemon
        {stager} wait photos --timeout 30
        grep -o 'user_id=65534' /proc/self/mountinfo
        cat photos/d/a.txt
        {compare}
        {stager} unmount photos
        ls photos
    """
    # A process table of its own too, so that no mount outlives a failure.
    argv = ["unshare", "--mount", "--pid", "--fork", "--mount-proc", "sh", "-c", _AS_NOBODY, script]
    done = subprocess.run(argv, capture_output=True, text=True)
    assert (done.returncode, done.stdout) == (0, "user_id=65534\nhello\n"), done.stderr
