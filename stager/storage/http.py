"""The terms of HTTP requests: time limits, certificates, proxies, and how failures are told."""

import contextlib
import errno
import functools
import os
import socket
import ssl
from contextvars import ContextVar

from stager.errors import UnavailableError, UsageError
from stager.redaction import redact
from stager.storage.base import Cause, RequestError
from stager.storage.urls import Endpoint, is_loopback, scheme_of

VERSION = "x-ms-version: 2023-11-03\r\n"
CONNECT_SECONDS = 10
# A reply that brings fewer than STALL_BYTES in STALL_SECONDS is given up.
STALL_SECONDS = 15
STALL_BYTES = 1024
SLOW_CALL_SECONDS = 35  # in place of STALL_SECONDS: Azure allows itself 30 for a listing
JAM_SECONDS = 60  # in place of STALL_SECONDS: TCP pauses long on a link that drops much
IDLE_SECONDS = 60
_UPLOAD_STALL_SECONDS = 60  # the service may take this long to commit a block list
_SLOWEST_UPLOAD = 32 << 10  # bytes a second, at which the buffers on the way may drain

Headers = dict[bytes, bytes]  # names in lower case


class Traffic:
    """What the transport has done for one attempt so far, by which the engine tells if it hangs."""

    name = ""  # the request's path, without its query
    sent = received = 0  # bytes
    waiting = False  # for storage, which should answer promptly; not for the disk
    on_new_connection = False
    in_jam = False  # set by the engine: the link is choked, so silence is to be expected


# The engine sets one for each attempt. Nobody reads the default.
current_traffic = ContextVar("current_traffic", default=Traffic())  # noqa: B039


@functools.cache
def _tls_context(
    cert_file: str | None, cert_dir: str | None, bundle: str | None, quick: bool
) -> ssl.SSLContext:
    if quick:
        with contextlib.suppress(OSError):
            folder = ssl.get_default_verify_paths().capath
            return ssl.create_default_context(cafile=cert_file, capath=folder)
    context = ssl.create_default_context()
    if bundle and os.path.isdir(bundle):
        context.load_verify_locations(capath=bundle)
    elif bundle and bundle != cert_file:
        with contextlib.suppress(OSError):  # a refused certificate then names the variable
            context.load_verify_locations(bundle)
    if not context.cert_store_stats()["x509"]:  # as in a slim image
        import certifi

        context.load_verify_locations(certifi.where())
    return context


def tls_context(*, quick: bool = False) -> ssl.SSLContext:
    """It trusts the system's certificates, and those that the request for a token trusts.

    Loading those bundles takes a tenth of a second. A `quick` context has only SSL_CERT_FILE and
    the system's folder, from which OpenSSL reads just the certificate that it needs.
    """
    setting = os.environ.get
    bundle = setting("REQUESTS_CA_BUNDLE") or setting("CURL_CA_BUNDLE")
    return _tls_context(setting("SSL_CERT_FILE"), setting("SSL_CERT_DIR"), bundle, quick)


def proxy_for(endpoint: Endpoint) -> str | None:
    if not any(name.lower().endswith("_proxy") for name in os.environ):
        return None
    if not endpoint.secure and is_loopback(endpoint.host):  # an emulator, which no proxy reaches
        return None
    from urllib.request import getproxies, proxy_bypass

    proxies = getproxies()
    proxy = proxies.get("https" if endpoint.secure else "http") or proxies.get("all")
    if not proxy or proxy_bypass(endpoint.authority):
        return None
    if scheme_of(proxy) not in ("", "http", "https"):
        raise UsageError(
            f"A {scheme_of(proxy)} proxy is not supported. Name an http:// one in HTTPS_PROXY, or "
            f"add {endpoint.host} to NO_PROXY."
        )
    return proxy if scheme_of(proxy) else f"http://{proxy}"


def patience(body_bytes: int, slow: bool) -> float:
    """The seconds for which a request may show no progress."""
    if body_bytes:
        return _UPLOAD_STALL_SECONDS + body_bytes / _SLOWEST_UPLOAD
    return SLOW_CALL_SECONDS if slow else STALL_SECONDS


def condition(header: str, etag: str) -> str:
    if not etag.isprintable():
        raise RequestError(Cause.REJECTED, "The recorded ETag is not valid. Pin the files again.")
    return f'{header}: "{etag}"\r\n'


def stalled(seconds: float) -> RequestError:
    return RequestError(Cause.STALLED, f"Storage sent next to nothing for {seconds:.0f} s.")


def too_long() -> RequestError:
    return RequestError(Cause.SERVER_ERROR, "Storage sent an unexpected reply: an endless body.")


def broken(reason: object) -> RequestError:
    return RequestError(Cause.NETWORK, f"The connection broke: {redact(str(reason))[:200]}.")


def connect_failure(endpoint: Endpoint, error: BaseException) -> Exception:
    host = endpoint.authority
    if isinstance(error, ssl.SSLCertVerificationError):
        reason = getattr(error, "verify_message", str(error))
        return UnavailableError(
            f"The TLS certificate of {host} is not trusted: {reason}. Check this machine's clock; "
            "behind a proxy that inspects TLS, point REQUESTS_CA_BUNDLE or SSL_CERT_FILE at "
            "its certificate."
        )
    if isinstance(error, ssl.SSLError) and "WRONG_VERSION_NUMBER" in str(error):
        return UsageError(f"{host} does not speak TLS. Write http://, or correct the port.")
    if isinstance(error, socket.gaierror):
        detail = f"DNS has no address for {host}. Check the account's name and this machine's DNS."
        if endpoint.is_azure:
            detail += " stager needs the blob endpoint, for dfs and abfss URLs too."
    elif isinstance(error, ssl.SSLError):
        detail = f"The TLS handshake with {host} failed: {error}. Check the scheme and the port."
    elif isinstance(error, OSError) and error.errno in (errno.EMFILE, errno.ENFILE):
        detail = "This process has too many open files. Raise `ulimit -n`."
    else:
        number = getattr(error, "errno", None)
        reason = os.strerror(number) if number else str(error) or "timed out"
        detail = f"Cannot connect to {host}: {redact(reason)}. Check the URL and the network."
    return RequestError(Cause.UNREACHABLE, detail)
