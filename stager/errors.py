"""Errors that end a whole operation. Each message names the cause and the fix."""

from typing import Any

from stager.redaction import hide_signatures


class StagerError(Exception):
    """Base of every error that stager raises. `exit_code` is what the command exits with."""

    exit_code = 1
    report: Any = None  # what a download had done when this ended it

    def __init__(self, message: str = "") -> None:
        super().__init__(hide_signatures(message))  # any argument that it quotes may be a secret


class UsageError(StagerError):
    """An argument or an input file is wrong."""

    exit_code = 2


class CredentialError(StagerError):
    """Credentials are missing, wrong or expired, or lack a permission."""

    exit_code = 3


class DiskError(StagerError):
    """The local disk is full or cannot be written."""

    exit_code = 4


class UnavailableError(StagerError):
    """The deadline passed, or storage could not be reached."""

    exit_code = 5


def error_of(exit_code: int | None, message: str) -> StagerError:
    kinds = (UsageError, CredentialError, DiskError, UnavailableError)
    return next((kind for kind in kinds if kind.exit_code == exit_code), StagerError)(message)
