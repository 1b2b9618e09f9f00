"""Opens the two sides of `datasets diff`, each a registered version or a manifest."""

import tempfile

from stager.engine.engine import Engine
from stager.files import Place
from stager.options import place_text
from stager.sources.registry import layout
from stager.sources.registry.differences import Difference, Side, compare
from stager.sources.registry.layout import Reference
from stager.sources.registry.relabelling import KeptList
from stager.sources.remote_files import copy_blob
from stager.sources.session import MANIFEST_SUFFIX, Session
from stager.storage.urls import redact
from stager.threads import in_thread


async def compare_datasets(session: Session, old: Place, new: Place) -> Difference:
    engine = Engine(session.gate)
    before = await _open_side(session, engine, place_text(old, "OLD"))
    after = await _open_side(session, engine, place_text(new, "NEW"))
    lists = None
    if before.labels and after.labels and before.labels != after.labels:
        lists = await _open_list(session, engine, before), await _open_list(session, engine, after)
    return await in_thread(compare, before, after, lists)


async def _open_side(session: Session, engine: Engine, text: str) -> Side:
    # A dataset's name has no slash.
    if ("/" in text or text.endswith(MANIFEST_SUFFIX)) and not text.endswith("/labels"):
        if manifest := await session.open_manifest(text, engine):
            return Side(redact(text), manifest, None)
        await session.open_file(text, engine)  # which says what is wrong with the path
    reference = Reference.parse(text)
    catalog = await session.open_catalog(engine)
    version = await catalog.find(reference)
    return Side(str(version), await session.open_manifest_of(catalog, version), version)


async def _open_list(session: Session, engine: Engine, side: Side) -> KeptList:
    assert side.version is not None and side.labels is not None
    catalog, copy = await session.open_catalog(engine), tempfile.TemporaryFile()  # noqa: SIM115
    name = layout.objects_folder(side.version.name) + layout.object_name(side.labels.sha256)
    await copy_blob(engine, catalog.store, name, session.enter_context(copy))
    base = session.list_base(side.manifest.info.source, side.version.record.source)
    return KeptList(side.labels, copy, base)
