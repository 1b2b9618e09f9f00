"""How long a training loop waits for its data."""

from collections.abc import Iterable, Iterator
from time import perf_counter
from typing import Any, Generic, NamedTuple, TypeVar

from torch.profiler import record_function

T = TypeVar("T")


class Step(NamedTuple):
    wait_seconds: float  # until the batch came
    seconds: float  # that, and the body of the loop


class TimedLoader(Generic[T]):
    """Gives what `loader` gives, and keeps in `steps` the finished steps of the latest epoch.

    The two parts of a step show in torch's profiler as `stager.wait` and `stager.step`.
    """

    def __init__(self, loader: Iterable[T]) -> None:
        self.loader = loader
        self.steps: list[Step] = []
        # From Python 3.12, the test for a protocol does not ask `__getattr__`.
        for name in ("state_dict", "load_state_dict"):
            if hasattr(loader, name):
                setattr(self, name, getattr(loader, name))

    def __getattr__(self, name: str) -> Any:
        """A framework sets the epoch through the loader's `sampler`, and must find it here."""
        if name == "loader" or name.startswith("_"):  # as while it is unpickled
            raise AttributeError(name)
        return getattr(self.loader, name)

    def __iter__(self) -> Iterator[T]:
        self.steps = steps = []
        batches = self._batches()
        while True:
            began = perf_counter()
            with record_function("stager.wait"):
                try:
                    batch = next(batches)
                except StopIteration:
                    return
            came = perf_counter()
            try:
                with record_function("stager.step"):
                    yield batch
            finally:  # also the step that breaks out of the loop
                steps.append(Step(came - began, perf_counter() - began))

    def _batches(self) -> Iterator[T]:
        """So that starting the workers counts as waiting for the first batch."""
        yield from self.loader

    def __len__(self) -> int:
        loader: Any = self.loader
        return len(loader)

    @property
    def wait_share(self) -> float:
        """The part of the epoch so far that went on waiting, from 0 to 1."""
        seconds = sum(step.seconds for step in self.steps)
        return sum(step.wait_seconds for step in self.steps) / seconds if seconds else 0.0

    def __str__(self) -> str:
        seconds = sum(step.seconds for step in self.steps)
        return (
            f"{len(self.steps):,} steps in {seconds:.1f} s, {self.wait_share:.0%} waiting for data"
        )
