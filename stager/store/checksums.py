"""Comparing bytes with the MD5 that is stored beside them."""

from binascii import b2a_base64

from stager.store.base import Cause, RequestError


def encode_md5(digest: bytes) -> str:
    return b2a_base64(digest, newline=False).decode()


def check_md5(digest: bytes, stored: str | None) -> None:
    if encode_md5(digest) != stored:
        raise RequestError(
            Cause.CHECKSUM,
            "The bytes do not match the stored MD5. If that is what is wrong, pass --no-checksum.",
        )
