"""Files that could not be read: what is logged, and which error a reader gets."""

import errno
from time import monotonic

from stager.errors import CredentialError, StagerError
from stager.progress import log
from stager.reading.index import Index
from stager.storage.base import Cause, RequestError

_QUIET_SECONDS = 5.0
_ABSENT = (Cause.NOT_FOUND, Cause.FOLDER)


class Failures:
    def __init__(self, index: Index) -> None:
        self.by_position: dict[int, RequestError] = {}  # until a request for the file succeeds
        self._index = index
        self._quiet_until = 0.0

    def note(self, position: int, error: Exception | None) -> None:
        if error is None:
            self.by_position.pop(position, None)
        elif isinstance(error, RequestError):
            if position not in self.by_position:
                entry = self._index[position]
                row = f" (row {entry.row})" if entry.row else ""
                log.warning("Cannot read %r%s, %s: %s", entry.path, row, error.cause, error)
            self.by_position[position] = error.with_traceback(None)
        elif monotonic() > self._quiet_until:  # an outage fails every file alike
            self._quiet_until = monotonic() + _QUIET_SECONDS
            trace = None if isinstance(error, StagerError) else error
            log.error("Cannot read %r: %s", self._index.path(position), error, exc_info=trace)

    def as_os_error(self, position: int, error: RequestError | StagerError) -> OSError:
        cause = error.cause if isinstance(error, RequestError) else None
        code = errno.EIO
        if cause in _ABSENT and self._index.size(position) is None:
            code = errno.ENOENT
        elif cause in (*_ABSENT, Cause.CHANGED):
            code = errno.ESTALE
        elif cause is Cause.FORBIDDEN or isinstance(error, CredentialError):
            code = errno.EACCES
        return OSError(code, str(error), self._index.path(position))
