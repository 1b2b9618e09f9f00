"""Ends a run early when everything fails in a way that points at the command, not at a file.

When none of a list's first names exists, the list and SOURCE probably disagree, and it says how.
"""

import posixpath
import shlex
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import aclosing, suppress
from functools import partial
from unicodedata import normalize
from urllib.parse import unquote

from stager.engine.engine import Engine
from stager.engine.reads import probe
from stager.errors import CredentialError, UsageError
from stager.lists import Account
from stager.selection.entry import Entry, path_problem
from stager.sources.failures import A_FOLDER, Failure, unusable
from stager.sources.listing import Lister
from stager.storage.base import Cause, RequestError, Store
from stager.units import Allowance

MISSES_TO_STOP = 200
_MISSES_TO_EXPLAIN = 32
_REFUSALS_TO_STOP = 16
_EXTENSIONS = (".jpg", ".png", ".jpeg", ".JPG", ".JPEG", ".tif", ".wav")
_FOLDER_CHECKS = 200  # for each extension


class FolderCheck:
    """Tells whether a missing name is a folder, which --allow-missing must not cover.

    Each check costs a listing, so after many misses with one extension it stops checking those.
    """

    def __init__(self, engine: Engine, store: Store) -> None:
        self._engine = engine
        self._store = store
        self._files: Counter[str] = Counter()  # by extension

    async def is_folder(self, missing: str) -> bool:
        extension = posixpath.splitext(missing)[1]
        if self._files[extension] >= _FOLDER_CHECKS:
            return False
        found = bool(await _first_blobs(self._engine, self._store, f"{missing}/", 1))
        self._files[extension] += not found
        return found


class FirstFailures:
    """Watches a run's growing list of `failures`, and its count of `successes`."""

    def __init__(
        self,
        engine: Engine,
        store: Store,
        unconfirmed: Account | None,
        failures: list[Failure],
        successes: Callable[[], int],
        allowance: Allowance | None = None,
    ) -> None:
        """`unconfirmed` is the account of a list whose names only storage can confirm."""
        self._allowance = allowance or Allowance()
        self._engine = engine
        self._store = store
        self._unconfirmed = unconfirmed
        self._failures = failures
        self._successes = successes
        self._refusals = 0
        self._successes_at_refusal = 0
        self._explained = False
        self._folders = FolderCheck(engine, store)

    async def check(self, cause: Cause) -> None:
        """Call after each failure."""
        if cause is Cause.NOT_FOUND and self._unconfirmed and self._allowance[0]:
            at, (path, row, *_) = len(self._failures) - 1, self._failures[-1]
            if await self._folders.is_folder(path):
                self._failures[at] = unusable(Entry(path, row=row, problem=A_FOLDER))
        successes = self._successes()
        if cause is Cause.FORBIDDEN:  # a role can also be taken away in mid-run
            self._refusals = 1 + (self._refusals if successes == self._successes_at_refusal else 0)
            self._successes_at_refusal = successes
            if self._refusals >= (MISSES_TO_STOP if successes else _REFUSALS_TO_STOP):
                raise CredentialError(self._failures[-1].detail)
        if not successes and len(self._failures) >= _MISSES_TO_EXPLAIN:
            # A sorted list may begin with all of its missing names.
            amount, is_percent = self._allowance
            may_be_allowed = amount > 0 if is_percent else len(self._failures) <= amount
            await self._check_misses(stop=not may_be_allowed)

    async def check_at_end(self) -> None:
        if not self._successes():
            for failure in self._failures:
                if failure.cause == Cause.FORBIDDEN:
                    raise CredentialError(failure.detail)
            await self._check_misses(stop=True)

    async def _check_misses(self, *, stop: bool) -> None:
        if self._unconfirmed is None or (self._explained and not stop):
            return
        first = self._failures[: 2 * MISSES_TO_STOP]
        missing = [failure.path for failure in first if failure.cause == Cause.NOT_FOUND]
        lead = f"None of the first {len(missing)} names tried is under {self._store.url}."
        if missing and not self._explained:
            self._explained = True
            mistake = await likely_mistake(self._engine, self._store, missing, self._unconfirmed)
            if mistake and not self._successes():
                raise UsageError(f"{lead} {mistake}")
        if stop and len(missing) >= MISSES_TO_STOP and not self._successes():
            raise UsageError(
                f"{lead} One is {missing[0]!r}. Names are relative to SOURCE and case-sensitive: "
                "check the prefix and --column. If the list is right, put a name that exists first."
            )


async def likely_mistake(
    engine: Engine, store: Store, names: list[str], account: Account
) -> str | None:
    """Try a few repairs of the first names, and give the flag for one that finds a blob."""
    for name in names[:2]:
        for repaired, mistake in _repairs(name, store.url, account):
            if not path_problem(repaired):
                with suppress(RequestError):
                    await probe(engine, store, Entry(repaired), urgent=True)
                    return f"{name!r} does not exist, but {repaired!r} does: {mistake}"
    # A folder or an extension that the names lack cannot be guessed, only seen.
    wanted = set(names)
    for prefix in (f"{names[0]}.", ""):
        for blob in await _first_blobs(engine, store, prefix):
            for folder, name, extension in _ways_to_cut(blob):
                if name in wanted and name != blob:
                    lacking = " and ".join(map(repr, filter(None, (folder, extension))))
                    fix = _name_flag(account, before=folder, after=extension)
                    mistake = f"the names lack {lacking}. {fix}"
                    return f"{name!r} does not exist, but {blob!r} does: {mistake}"
    return None


def _name_flag(account: Account, conversion: str = "", before: str = "", after: str = "") -> str:
    """Advice to use the `--name` that makes each name as it is made now, and then changes it so."""
    template = account.templates[0] if account.templates else "{1}"
    if conversion:
        template = template.replace("}", f":{conversion}}}")
    before, after = (text.replace("{", "{{").replace("}", "}}") for text in (before, after))
    flag, asked = f"--name {shlex.quote(before + template + after)}", account.asked_with
    return f"Use {flag} in place of your {asked}." if asked else f"Add {flag}."


def _repairs(name: str, source_url: str, account: Account) -> Iterator[tuple[str, str]]:
    """Names that might exist in place of `name`, each with the mistake that this would show."""
    parts, flag = name.split("/"), partial(_name_flag, account)
    for depth in range(1, min(len(parts), 12)):
        lead = "/".join(parts[:depth]) + "/"
        if f"/{lead}" in unquote(source_url):
            mistake = f"the names repeat the prefix or container {lead!r}, which SOURCE already has"
        else:
            mistake = f"the names start with {lead!r}, which the blobs' do not"
        yield name[len(lead) :], f"{mistake}. Add --strip-prefix {shlex.quote(lead[:-1])}."
    for suffix in _EXTENSIONS if "." not in parts[-1] else ():
        yield name + suffix, f"the names lack the extension {suffix}. {flag(after=suffix)}"
    if unquote(name) != name:
        yield unquote(name), f"the names are percent-encoded. Decode them. {flag('unquote')}"
    for form in ("NFC", "NFD"):
        if (other := normalize(form, name)) != name:
            yield other, f"the blobs spell accents in Unicode {form}. {flag(form.lower())}"
    stem, extension = posixpath.splitext(name)
    if name != name.lower():
        yield name.lower(), f"names are case-sensitive. {flag('lower')}"
    if (swapped := extension.swapcase()) != extension:
        yield stem + swapped, f"names are case-sensitive. {flag('stem', after=swapped)}"
    if len(words := name.split()) > 1:
        for number, word in enumerate(words[:4], 1):
            yield word, f"spaces separate the list's columns. Add --column {number}."


async def _first_blobs(engine: Engine, store: Store, prefix: str, most: int = 1000) -> list[str]:
    try:
        async with aclosing(Lister(engine, store).pages(prefix, most=most)) as pages:
            return [entry.path for entry in (await anext(pages)).entries]
    except (RequestError, CredentialError):  # a credential for reading need not allow listing
        return []


def _ways_to_cut(blob: str) -> Iterator[tuple[str, str, str]]:
    """A blob's name as a leading folder, a rest and an extension. Either end may be empty."""
    starts = [0, *(at + 1 for at, mark in enumerate(blob) if mark == "/")]
    ends = [len(blob), *(at for at in range(starts[-1], len(blob)) if blob[at] == ".")]
    return ((blob[:start], blob[start:end], blob[end:]) for start in starts for end in ends)
