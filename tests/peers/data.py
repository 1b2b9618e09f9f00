from random import Random

_random = Random(17)
SMALL = {f"small/{n:02}.bin": _random.randbytes(n * 1500) for n in range(40)}
LARGE = {f"large/{n}.bin": _random.randbytes(1_500_000 + n) for n in range(2)}
BLOBS = SMALL | LARGE
SIZE = sum(map(len, BLOBS.values()))
