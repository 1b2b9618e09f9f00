"""A node takes its place in the attempt that its files belong to, or begins a new one."""

import asyncio
import os

from stager.errors import UnavailableError, UsageError
from stager.progress import log
from stager.publishing import attempts
from stager.publishing.checkpoints import Attempt, Claim, Header, Records, without_numbers
from stager.publishing.matching import Matcher
from stager.publishing.runs import Times
from stager.selection.shards import Shard
from stager.storage.base import Writer

KEEP_IN_STEP = "let all nodes write their files before any saves, or give all --attempt STEP"
_TRIES = 20
_PAUSE_SECONDS = 3.0  # of a late node, in which the others would begin to save the name again


class Joiner:
    def __init__(
        self,
        records: Records,
        writer: Writer,
        path: str,
        shard: Shard,
        job: str,
        claim: Claim,
        times: Times,
    ) -> None:
        self.takes_turns = False  # the nodes are so far out of step that no save gets whole
        self._records = records
        self._writer = writer
        self._path = path
        self._name = os.path.basename(path)
        self._shard = shard
        self._job = job
        self._claim = claim
        self._times = times
        self._known = records.last_numbers[self._name]
        self._is_too_late = self._has_paused = False

    async def join(self, *, is_vouched_for: bool) -> Attempt:
        """`--attempt` vouches that the job's saves of this name are all of one step."""
        records, writer, (node, nodes) = self._records, self._writer, self._shard
        claim = self._claim
        if not (claim.files or is_vouched_for):
            await self._refuse_if_unwritten()
        for _ in range(_TRIES):
            attempt = await self._choose(is_vouched_for or nodes == 1 or not claim.files)
            if attempt is None:
                header = Header("", nodes, self._job, self._times.asked, self._times.written)
                await attempts.begin(records, writer, self._name, header, claim)
            elif node in attempt.claims or await attempts.take_place(writer, attempt, node, claim):
                await self._refuse_a_part_for_each_rank()
                await self._refuse_a_part_for_each_node()
                return attempt
            await records.refresh()
        raise UnavailableError(
            f"Other saves of {self._name!r} keep getting in the way. Let one job at a time use a "
            "name."
        )

    def _tried(self) -> list[Attempt]:
        return attempts.tried(self._records, self._name, self._shard.count, self._job)

    async def _choose(self, cannot_mix: bool) -> Attempt | None:
        records, node, tried = self._records, self._shard.index, self._tried()
        if not tried:
            return None
        later = tried[-1:] if cannot_mix else tried
        if own := [attempt for attempt in later if node in attempt.claims]:
            attempt, claim = own[-1], await records.claim(own[-1], node)
            # A save of these very files, which was cut short or is another rank's.
            is_open = node not in attempt.manifests or attempt.number > self._known
            if claim and claim.stamp == self._claim.stamp and is_open:
                return attempt
            later = [each for each in later if each.number > attempt.number]
        began = self._times.restarted
        # Where nodes share a machine, a restore elsewhere on it may be another's.
        if not await attempts.has_neighbour(records, tried[-1], self._claim):
            began = max(began, self._times.restored)
        if records.clock_offset:  # storage tells its time only to the second
            began -= 1
        if not (later := [attempt for attempt in later if attempt.header.began >= began]):
            return None
        return later[-1] if cannot_mix else await self._match(later, began)

    async def _match(self, candidates: list[Attempt], began: float) -> Attempt | None:
        matcher = Matcher(self._records, self._job, began, self._times)
        attempt = await matcher.written_with(candidates)
        if attempt is None and await matcher.may_be_late_for(candidates[-1]):
            attempt = candidates[-1]
        if attempt is not None:
            if self._has_paused or self._times.written <= attempt.header.began:
                return attempt
            self._has_paused = True
            await asyncio.sleep(_PAUSE_SECONDS)
            await self._records.refresh()
            return await self._choose(cannot_mix=False)
        if not self._is_too_late:
            self._is_too_late = True
            log.warning(
                "These files were not written together with another node's %r, so they begin a "
                "new checkpoint. If this node has missed no save, %s.",
                *(self._name, KEEP_IN_STEP),
            )
            # Saves may have been killed, but hardly so many in a row.
            self.takes_turns = attempts.are_fruitless(matcher.named_like(self._name))
        return None

    def _of_this_run(self, attempt: Attempt) -> bool:
        header, began = attempt.header, max(self._times.restarted, self._times.restored)
        return (header.nodes, header.job) == (self._shard.count, self._job) and header.began > began

    async def _refuse_if_unwritten(self) -> None:
        """A node that had files for the last step has none when its trainer died before writing."""
        kind, whole = without_numbers(self._name), self._records.newest_first()
        last = next((each for each in whole if without_numbers(each.name) == kind), None)
        if last is None or not self._of_this_run(last):
            return
        if (claim := await self._records.claim(last, self._shard.index)) and claim.files:
            raise UsageError(
                f"Found no files in {self._path}, though this node saved some for {last.name!r}. "
                "Write them first. If it now has none, give all nodes --attempt STEP."
            )

    async def _refuse_a_part_for_each_node(self) -> None:
        """Without --shard, each node's files would pass for a whole checkpoint."""
        own = self._claim
        if self._shard.count > 1 or not own.node:
            return
        for attempt in filter(self._of_this_run, self._tried()[-2:]):
            other = await self._records.claim(attempt, 0)
            if not (other and other.node) or other.files.keys() <= own.files.keys():
                continue
            same_job, same_node = map(str.__eq__, other.node.split(), own.node.split())
            if same_job and not same_node:
                raise UsageError(
                    f"Another node of this job has saved other files as {attempt.name!r}, so that "
                    "checkpoint is only a part. Save again on all nodes with --shard auto."
                )

    async def _refuse_a_part_for_each_rank(self) -> None:
        """Each would pass for all of its node's files."""
        records, node = self._records, self._shard.index
        for attempt in self._tried()[-2:]:
            other = await records.claim(attempt, node) if self._claim.rank else None
            if not (other and other.rank):
                continue
            same_launch, same_rank = map(str.__eq__, other.rank.split(), self._claim.rank.split())
            if same_rank or not same_launch:
                continue
            theirs = other.files.keys() - self._claim.files.keys()  # or an earlier step's
            are_here = (os.path.exists(f"{self._path}/{name}") for name in theirs)
            if other.folder != self._claim.folder or any(are_here):
                raise UsageError(
                    f"Another rank of this node saves other files as {attempt.name!r}. Save "
                    "one folder for each node once all ranks have written, or give each rank "
                    "its own folder and --shard RANK/WORLD_SIZE."
                )
