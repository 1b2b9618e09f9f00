"""A Blob service on loopback, with latency, account limits, faults and generated blobs."""

from stager.simulator.certificate import write_certificate
from stager.simulator.faults import Fault
from stager.simulator.generated import GeneratedBlobs
from stager.simulator.process import SimulatorProcess
from stager.simulator.settings import Settings
from stager.simulator.simulator import Simulator
from stager.simulator.stats import Request, Stats

__all__ = [
    "Fault",
    "GeneratedBlobs",
    "Request",
    "Settings",
    "Simulator",
    "SimulatorProcess",
    "Stats",
    "write_certificate",
]
