"""Nodes in one process, linked by queues."""

import asyncio
import contextlib
from collections import defaultdict

from stager.blocking import run
from stager.node.download_job import stage
from stager.options import DownloadOptions, Options
from stager.peers.group import LinkError, Links


class QueueLink:
    def __init__(self, cluster, me, other):
        self._cluster, self._me, self._other = cluster, me, other

    async def send(self, parts):
        message = self._cluster.on_wire(self._me, self._other, b"".join(parts))
        if message is not None:
            self._cluster.sent.append(message)
            self._cluster.queues[self._me, self._other].put_nowait(message)

    async def receive(self):
        if (message := await self._cluster.queues[self._other, self._me].get()) is None:
            raise LinkError
        return message


class Cluster:
    """`on_wire(sender, receiver, message)` may change a message, or drop it by returning None."""

    def __init__(self, folder, nodes):
        self.dests = [folder / f"node{node}" for node in range(nodes)]
        self.on_wire = lambda sender, receiver, message: message
        self.before = {}  # what happens before a node starts, once the earlier ones have joined

    def download(self, source, each=None, **keywords):
        """Every node's report or error. `each` has more keywords for some nodes."""
        self.queues, self.sent, self.waits = defaultdict(asyncio.Queue), [], []

        async def run_all():
            self.tasks = []
            for node, dest in enumerate(self.dests):
                if node in self.before:
                    await asyncio.to_thread(self.before[node])
                given = {"progress": False, "processes": 1, "replicate_wait": 100} | keywords
                options = Options(DownloadOptions, given | (each or {}).get(node, {}))
                joined = asyncio.Event()
                work = stage(source, dest, options, connect=self._connect(node, joined, everyone))
                self.tasks.append(asyncio.create_task(work))
                self.tasks[-1].add_done_callback(lambda _, joined=joined: joined.set())
                await joined.wait()
            everyone.set()
            return await asyncio.gather(*self.tasks, return_exceptions=True)

        everyone = asyncio.Event()
        return run(run_all())

    def _connect(self, me, joined, everyone):
        @contextlib.asynccontextmanager
        async def connect(key, wait):
            others = [node for node in range(len(self.dests)) if node != me]
            self.waits.append(wait)
            joined.set()
            await everyone.wait()
            try:
                yield Links(me, {node: QueueLink(self, me, node) for node in others})
            finally:
                for node in others:
                    self.queues[me, node].put_nowait(None)

        return connect
