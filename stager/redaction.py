"""Finding secrets in text, and taking them out."""

import re

ACCOUNT_KEY = r"(?<![A-Za-z0-9+/])[A-Za-z0-9+/]{86}=="
# The other spellings are those of a URL within another, in HTML, and in some writers' JSON.
_EQUALS = r"(?:=|%3D|\\u003d)"
_WORD_START = r"(?:\b|(?<=%26)|(?<=%3F)|(?<=%3B)|(?<=\\u0026))"
SECRET = rf"(?i:(?:[?&;]|%26|%3F|%3B|\\u0026)sig{_EQUALS}[^&\s]|AccountKey{_EQUALS}\S)"
# Other sites' public URLs have a `sig` too, but no `sv` beside it, and fewer than 44 characters.
OF_AZURE = rf'(?i)AccountKey|{_WORD_START}(sv{_EQUALS}|sig{_EQUALS}[^&\s,"]{{40}})'
_SIGNATURE = rf"(?i){_WORD_START}(sig|AccountKey|SharedAccessSignature){_EQUALS}[^&;\s'\")]+(?<!:)"


def hide_signatures(text: str) -> str:
    """Text without any SAS, key, or login in a web address, and otherwise unchanged."""
    text = re.sub(r"(?i)(https?://)[^/\s,'\"]*@", r"\1", text)  # a token may be the user's name
    return re.sub(ACCOUNT_KEY, "…", re.sub(_SIGNATURE, r"\1=…", text))


def redact(text: str) -> str:
    """Text without the parts of URLs and connection strings that can hold a secret."""
    text = re.sub(r"(://[^/\s:@]*):[^/\s]*@", r"\1@", hide_signatures(text))
    return re.sub(r"(://[^\s?]*)\?[^\s'\"]*", r"\1", text)
