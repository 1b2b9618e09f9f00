import shlex
import sys
from contextlib import ExitStack

from tests.harness import free_port, tree
from tests.harness.command import EXECUTABLE, Background
from tests.node.data import BLOBS, gets


def test_two_nodes_of_two_ranks_fetch_each_blob_once(photos, tmp_path):
    (tmp_path / "list.txt").write_text("\n".join(BLOBS))
    photos.configure(latency=0.3)
    port, folders = free_port(), [tmp_path / "node0", tmp_path / "node1"]
    with ExitStack() as running:
        launchers = []
        for node, folder in enumerate(folders):
            folder.mkdir()
            download = shlex.join([str(EXECUTABLE), "download", photos.url(), "data"])
            script = f'{download} --files ../list.txt --shard auto && touch "done$RANK"'
            torchrun = [sys.executable, "-m", "torch.distributed.run", "--nnodes=2"]
            torchrun += ["--nproc-per-node=2", f"--node-rank={node}", f"--master-port={port}"]
            torchrun += ["--master-addr=127.0.0.1", "--local-addr=127.0.0.1"]
            argv = [*torchrun, "--no-python", "sh", "-c", script]
            launchers.append(Background(argv, folder, cwd=folder))
            running.callback(launchers[-1].wait, 60)
            running.callback(launchers[-1].terminate)  # it ends its ranks, which a kill would not
        for launcher in launchers:
            # Not finish(): torchrun may log a harmless traceback as its launchers part.
            assert launcher.wait(120) == 0, launcher.stderr_so_far()

    first, second = (tree(folder / "data") for folder in folders)
    assert len(list(tmp_path.glob("node*/done*"))) == 4
    assert (len(first), len(second)) == (6, 6)
    assert first | second == BLOBS
    assert gets(photos) == dict.fromkeys(BLOBS, 1)
