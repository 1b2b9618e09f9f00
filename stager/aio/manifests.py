"""`manifest` and `inspect`."""

from typing import Unpack

from stager.diagnostics.inspection import Inspection, InspectReport
from stager.diagnostics.inspection_page import inspection_page
from stager.diagnostics.markup import looks_like_page
from stager.errors import UsageError
from stager.files import OutFile, Place
from stager.options import InspectOptions, ManifestOptions, Options
from stager.progress import reporting
from stager.selection.manifest_reader import looks_like_manifest
from stager.sources.pinning import ManifestReport, Pinning
from stager.sources.session import Session
from stager.threads import deadline


async def manifest(
    source: Place, out: Place, **keywords: Unpack[ManifestOptions]
) -> ManifestReport:
    """Pin the selected files of `source` in the manifest `out`, which then serves as a source.

    Names that cannot be pinned are in the report, and the manifest holds the rest. After a
    `StagerError`, or if every name fails, `out` is left as it was.
    """
    options = Options(ManifestOptions, keywords)
    target = OutFile(out, "manifest", looks_like_manifest)
    async with deadline(options.timeout), Session(options) as session:
        pinning = Pinning(await session.open_subset(source, options), options.allow_missing)
        async with reporting(options.progress, pinning.progress):
            return await pinning.save(
                target,
                options.slice_size,
                inside_tars=options.inside_tars,
                tar_folders=options.tar_folders,
            )


async def inspect(source: Place, **keywords: Unpack[InspectOptions]) -> InspectReport:
    """Count and size the selected files of `source`, without downloading them.

    `by` adds the totals for each value of a column of the list.
    `nodes` adds the share that `shard` would give each of so many. `html` writes a page, for which
    a few images and parts of a few HDF5 files are read.
    """
    options = Options(InspectOptions, keywords)
    if options.nodes and options.shard is not None:
        raise UsageError("--nodes shows every node's share, and --shard selects one. Give either.")
    page = None if options.html is None else OutFile(options.html, "page", looks_like_page)
    inspection = Inspection(options.nodes, page.path if page else None, options.by)
    async with deadline(options.timeout), Session(options) as session:
        report = await inspection.run(await session.open_subset(source, options), options.progress)
    if page:
        with page.writing() as file:
            file.write(inspection_page(report, inspection.gallery, inspection.token_shards))
    return report
