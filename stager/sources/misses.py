"""When none of a list's first names exists, the list and SOURCE probably disagree. How?"""

from collections.abc import Iterator
from unicodedata import normalize
from urllib.parse import unquote

from stager.engine.reads import read_bytes
from stager.sources.dataset import Dataset
from stager.store.base import Read, RequestError

_EXTENSIONS = (".jpg", ".png", ".jpeg", ".JPG", ".JPEG")


async def likely_mistake(dataset: Dataset, names: list[str]) -> str | None:
    """Try a few repairs of the first names, and describe one that finds a blob."""
    for name in names[:2]:
        for repaired, mistake in _repairs(name, dataset):
            try:
                await read_bytes(dataset.engine, dataset.store, Read(repaired, 0, 1), urgent=True)
            except RequestError:
                continue
            return f"{name!r} does not exist, but {repaired!r} does: {mistake}"
    return None


def _repairs(name: str, dataset: Dataset) -> Iterator[tuple[str, str]]:
    parts = name.split("/")
    for depth in range(1, min(len(parts), 8)):
        lead = "/".join(parts[:depth]) + "/"
        if f"/{lead}" in unquote(dataset.store.url):
            mistake = (
                f"the names repeat the prefix or container {lead!r}, which SOURCE already has. "
                "Shorten SOURCE, or take it out of the names."
            )
        else:
            mistake = f"the names start with {lead!r}, which the blobs' do not. Take it out."
        yield name[len(lead) :], mistake
    if "." not in parts[-1]:
        for extension in _EXTENSIONS:
            yield name + extension, f"the names lack the extension {extension}. Add it."
    if unquote(name) != name and ".." not in unquote(name):
        yield unquote(name), "the names are percent-encoded. Decode them, or give full URLs."
    for form in ("NFC", "NFD"):
        if (other := normalize(form, name)) != name:
            yield other, f"the names spell accents differently. Normalise them to Unicode {form}."
    stem, dot, extension = name.rpartition(".")
    for other in dict.fromkeys([name.lower(), stem + dot + extension.swapcase()]):
        if other != name:
            yield other, "names are case-sensitive."
