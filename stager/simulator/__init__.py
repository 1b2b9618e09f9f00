"""A Blob service on loopback, with latency, account limits, faults and generated blobs."""

from stager.simulator.blobs import GeneratedBlobs
from stager.simulator.messages import Request, Stats
from stager.simulator.network import write_certificate
from stager.simulator.settings import Fault, Settings
from stager.simulator.simulator import Simulator, SimulatorProcess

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
