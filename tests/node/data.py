import json
from collections import Counter

BLOBS = {f"cam{n % 2}/{n:02}.jpg": f"photo {n}".encode() * 50 for n in range(12)}


def gets(sim):
    """How often each blob was asked for."""
    return Counter(request.name for request in sim.log if request.kind == "get")


def status(dest):
    path = dest / ".stager-status"
    return json.loads(path.read_text()) if path.exists() else {}
