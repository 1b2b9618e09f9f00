"""Upload a folder as most scripts do: the SDK's asyncio client, a fixed number at once."""

import asyncio
import sys
from pathlib import Path

from azure.storage.blob.aio import ContainerClient


async def upload(url: str, folder: Path, in_flight: int) -> None:
    paths = (path for path in folder.rglob("*") if path.is_file())
    async with ContainerClient.from_container_url(url) as container:

        async def work() -> None:
            for path in paths:
                name = path.relative_to(folder).as_posix()
                await container.upload_blob(name, path.read_bytes(), overwrite=True)

        await asyncio.gather(*(work() for _ in range(in_flight)))


if __name__ == "__main__":
    asyncio.run(upload(sys.argv[1], Path(sys.argv[2]), int(sys.argv[3])))
