"""Keep credentials out of URLs that are logged or stored. A doubtful case is masked."""

from __future__ import annotations

import re
import zlib
from functools import lru_cache
from urllib.parse import unquote

from scrapy_pushback.protocol.domains import HOSTNAME, canonical_host
from scrapy_pushback.protocol.keys import mask_path, mask_slot

_MASK = "***"
_USERINFO = re.compile(r"(?<=//)[^/?#]*@")
_PATH = re.compile(r"^((?:[^/?#]*//)?[^/?#]*)([^?#]*)")
_PARAMETER = re.compile(r"(?<=[?&;#])([^=&;#?]*)=([^&;#]*)")
_SECRET_NAME = re.compile(
    r"token|secret|passw|passphrase|passcode|credential|signature|session|sessid|jwt|hmac|bearer"
    r"|csrf|xsrf|auth(?!or(?!i[sz]))|(?<!mon|hoc|tur|joc|don)key(?!word|board|note)"
    r"|(?<![a-z])(?:sig|sid|pwd?|pass|otp|pin)(?![a-z])"
    r"|(?:access|verification|security|reset|login|invite)[-_]?code",
    re.IGNORECASE,
)
# These names hold a word of the pattern above, but in its everyday sense.
_ORDINARY_NAME = re.compile(
    r"(?:sort|order|group|filter|search|category|country|lang|language|locale|project|issue|meta"
    r"|currency|region|state|area|zip|post|postal|pin|product|item|status)[-_.]?(?:key|code)s?",
    re.IGNORECASE,
)
# A code or a ticket may be a login's or a catalogue's, so its value decides.
_AMBIGUOUS_NAME = re.compile(r"(?<![a-z])(?:code|ticket)(?![a-z])", re.IGNORECASE)
# These look like DE, en-US, books or AB-1234. Six to eight digits may be a one-time password.
_ORDINARY_VALUE = re.compile(r"(?![0-9]{6,8}$)[A-Z0-9_.-]{1,13}|[a-z_-]{1,12}(?:[-_][A-Z]{2})?")
_SECRET_VALUE = re.compile(r"^eyJ[\w-]+\.|(?=[A-Za-z]{0,63}[0-9])[A-Za-z0-9]{24}")
# Plugins put a few plain words in front of a slot's name, as in "zyte-api@example.com".
_SLOT_LABEL = re.compile(r"[a-z]{1,12}(?:[-_][a-z]{1,12}){0,2}@")


def mask_url(url: str) -> str:
    return _PATH.sub(lambda match: match[1] + mask_path(match[2]), _mask_credentials(url))


def slot_name(slot: object) -> str:
    """Name a `download_slot`, which may be a host, a proxy's URL or a key. Others stay distinct."""
    return _slot_name(str(slot))


@lru_cache(maxsize=4096)
def _slot_name(slot: str) -> str:
    name = _without_credentials(slot)
    return mask_slot(canonical_host(name) if HOSTNAME.fullmatch(name) else name)


def _mask_credentials(url: str) -> str:
    return _PARAMETER.sub(_mask_parameter, _USERINFO.sub(f"{_MASK}@", url))


def _without_credentials(name: str) -> str:
    """Release 0.2 stored slots under this name, so today's is made from it."""
    if "@" not in name and "=" not in name:
        return name
    label = match[0] if (match := _SLOT_LABEL.match(name)) else ""
    rest = name.removeprefix(label)
    masked = label + (
        _mask_credentials(rest) if "//" in rest else _mask_credentials(f"//{rest}")[2:]
    )
    return name if masked == name else f"{masked}#{zlib.crc32(name.encode()):08x}"


def looks_secret(value: str) -> bool:
    """Whether a value is a JSON Web Token, or has a long run of letters and digits."""
    return bool(_SECRET_VALUE.search(value))


def _mask_parameter(match: re.Match[str]) -> str:
    is_secret = _is_secret(match) or _hides_a_secret(unquote(match[2]))
    return f"{match[1]}={_MASK}" if is_secret else match[0]


def _is_secret(parameter: re.Match[str]) -> bool:
    name, value = unquote(parameter[1]), unquote(parameter[2])
    if not value or _ORDINARY_NAME.fullmatch(name):
        return looks_secret(value)
    if _AMBIGUOUS_NAME.search(name) and not _ORDINARY_VALUE.fullmatch(value):
        return True
    return bool(_SECRET_NAME.search(name)) or looks_secret(value)


def _hides_a_secret(value: str) -> bool:
    """Whether a value is itself a URL with credentials, as in ``?next=``."""
    return bool(_USERINFO.search(value)) or any(map(_is_secret, _PARAMETER.finditer(value)))
