"""A download through obstore, the Python binding of Rust's object_store, at its fastest."""

import functools
from collections.abc import Iterator
from urllib.parse import SplitResult

from obstore.store import AzureStore

from bench.clients import run

MIB = 1 << 20


@functools.cache
def shared_store(url: SplitResult) -> AzureStore:
    account, container = url.path.strip("/").split("/")
    return AzureStore(
        container,
        endpoint=f"{url.scheme}://{url.netloc}/{account}",
        account_name=account,
        sas_key=url.query,
        client_options={"allow_invalid_certificates": True},
    )


async def download(url: SplitResult, names: Iterator[str], dest: str) -> None:
    store = shared_store(url)
    for name in names:
        blob = await store.get_async(name)
        with open(f"{dest}/{name}", "wb", buffering=0) as file:
            # One call is quickest for a small blob; a large one would not fit in memory.
            if blob.meta["size"] >= 8 * MIB:
                async for piece in blob.stream(min_chunk_size=MIB):
                    file.write(piece)
            else:
                file.write(await blob.bytes_async())


if __name__ == "__main__":
    run(download)
