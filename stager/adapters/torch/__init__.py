"""For PyTorch: a dataset, a sampler and a timer for its DataLoader, and a loader of weights."""

from importlib.util import find_spec

from stager.errors import UsageError

if find_spec("torch") is None:
    raise UsageError("stager.adapters.torch needs PyTorch. Install stager's extra `torch`.")

from stager.adapters.torch.dataset import Dataset
from stager.adapters.torch.sampler import Sampler
from stager.adapters.torch.timing import Step, TimedLoader
from stager.adapters.torch.weights import stream_weights

__all__ = ["Dataset", "Sampler", "Step", "TimedLoader", "stream_weights"]
