"""`upload`."""

from typing import Unpack

from stager.files import Place
from stager.options import Options, UploadOptions
from stager.publishing.uploads import UploadReport, upload_files


async def upload(source: Place, url: Place, **keywords: Unpack[UploadOptions]) -> UploadReport:
    """Send a local folder's files, or one file, to Blob storage under their own names.

    Only what is new or changed is sent, and nothing is deleted. Files that fail are in the report.
    With `every`, it makes a pass every so many seconds until the event `stop` is set, and then a
    last one.
    """
    return await upload_files(source, url, Options(UploadOptions, keywords))
