"""Find API keys in text where nothing labels them: in a URL's path, or in the name of a slot.

A key is known only by its looks, so an id that looks like one is hidden too. Its digest takes its
place, which keeps distinct names distinct. Names are stored, so the digest must never change, and
hiding what has been hidden changes nothing.
"""

from __future__ import annotations

import hashlib
import re

DIGEST = re.compile(r"\*\*\*[0-9a-f]{12}")

_SHORTEST_KEY = 16
# A word is hidden whole, so a path that starts with another still does once both are masked.
_LONG_WORD = re.compile(rf"[\w-]{{{_SHORTEST_KEY},}}")
_LABELLED_WORD = re.compile(
    r"(/(?:api[-_]?)?(?:key|token|secret|password)/)((?=[\w-]*[0-9])[\w-]{6,})", re.IGNORECASE
)
_RUN = re.compile(rf"[A-Za-z0-9]{{{_SHORTEST_KEY},}}")
_KNOWN_FORM = re.compile(
    r"[0-9a-f]{8}(?:-[0-9a-f]{4}){3}-[0-9a-f]{12}|^[spr]k[-_](?:live|test|proj)[-_]|^xox[a-z]-",
    re.IGNORECASE,
)
# Random text changes between digits, capitals and small letters far more often than words do.
_CHANGE = re.compile(r"[a-z](?=[A-Z0-9])|[A-Z](?=[0-9]|[A-Z][a-z])|[0-9](?=[A-Za-z])")
_CHARACTERS_A_CHANGE = 4

_HOST = r"(?:(?:[\w-]+\.)+(?:[\w-]{0,15}|xn--[\w-]+)|localhost|\[[0-9A-Fa-f:.]+\])"
_PORT = r"(?::[0-9]{1,5})?"
# A host, a proxy or a page, after a plugin's label and with its credentials already masked.
_ADDRESS = re.compile(
    r"(?P<start>(?:[a-z_-]+@)?"
    rf"(?:(?:(?:\w+://)?(?:\*\*\*@)?{_HOST}|\w+://(?:\*\*\*@)?[\w-]+|\*\*\*@[\w-]+){_PORT}))"
    r"(?P<rest>(?:[/?][^@]*)?(?:#[0-9a-f]{8})?)"
)
_IPV6 = re.compile(r"(?:[0-9a-f]{0,4}:){2,7}[0-9a-f]{0,4}")
# A colon that no port follows may come before a password.
_SUSPECT_SLOT = re.compile(
    r":(?![0-9]{1,5}$)|[!$%^&]|[0-9]{10}|^[spr]k[-_].{8}"
    r"|(?<![a-z])(?:(?:api)?key|token|secret|password|bearer|basic)[-_ ].{6}",
    re.IGNORECASE,
)
_HOST_AND_WORD = re.compile(rf"{_HOST}:[a-z_-]{{1,15}}")
_SLOT_WORD = re.compile(r"[\w+/=-]{10,}")


def digest_of(text: str) -> str:
    salted = b"scrapy-pushback name " + text.encode(errors="replace")
    return f"***{hashlib.sha256(salted).hexdigest()[:12]}"


def mask_path(path: str) -> str:
    path = _LABELLED_WORD.sub(lambda match: match[1] + digest_of(match[2]), path)
    return _LONG_WORD.sub(lambda word: digest_of(word[0]) if _is_key(word[0]) else word[0], path)


def mask_slot(name: str) -> str:
    """Return a slot's name as it is if it is an address or plain words, and else its digest."""
    if address := _ADDRESS.fullmatch(name):
        return address["start"] + mask_path(address["rest"])
    if any(form.fullmatch(name) for form in (DIGEST, _IPV6, _HOST_AND_WORD)):
        return name
    is_suspect = _SUSPECT_SLOT.search(name) or any(map(_is_key, _SLOT_WORD.findall(name)))
    return digest_of(name) if is_suspect else name


def _is_key(word: str) -> bool:
    if any(not (run.isalpha() or run.isdigit()) for run in _RUN.findall(word)):
        return True
    # Words have few capitals, or nothing else. Where about half are, fewer changes will do.
    is_mixed = 0.3 < sum(map(str.isupper, word)) / len(word) < 0.75
    changes = len(_CHANGE.findall(word)) * (1.5 if is_mixed else 1)
    return changes * _CHARACTERS_A_CHANGE > len(word) or bool(_KNOWN_FORM.search(word))
