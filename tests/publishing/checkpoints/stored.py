"""What the run has in storage, without its records."""


def blobs(sim):
    return [name[4:] for name in sim.names() if not name.startswith("run/.checkpoints/")]
