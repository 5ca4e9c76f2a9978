"""The names of scopes. They are shown to users and are stored, so they hold no secret.

    shop.example                                    a host, or a slot
    api.example.com [account 1a2b3c4d5e6f]
    api.example.com/search [limit]                  a pattern of PUSHBACK_LIMITS
    api.example.com [quota search]
    api.example.com [quota 1a2b /channels/7]        a quota that counts each resource apart
    shop.example [path /search]
    *.shop.example [group]

A limit, a quota or a path of one account has that account's label after its own.
What looks like a key, in a slot or in a path, is replaced by *** and its digest.
"""

from __future__ import annotations

import hashlib
import re
import zlib
from functools import lru_cache

from scrapy_pushback.protocol.keys import mask_path, mask_slot

_LABEL = re.compile(r" \[(account|limit|path|group|quota)\b.*\]$")
_ACCOUNT = re.compile(r" \[account [0-9a-f]+\]$")
_LABELLED_SLOT_OF_0_1 = re.compile(r"\*\*\*@([^#]+)#([0-9a-f]{8})")


def kind_of(name: str) -> str:
    """Return "account", "limit", "path", "group" or "quota", or "host" for a host or a slot."""
    label = _LABEL.search(name) if name.endswith("]") else None
    return label[1] if label else "host"


def subject_of(name: str) -> str:
    """Return a name without its labels: a host, a pattern or a group."""
    return _LABEL.sub("", name)


def host_of(name: str) -> str:
    host = subject_of(name).partition("/")[0]
    return host.partition(":")[0] if host.count(":") == 1 and host != name else host


def scope_name(subject: str, kind: str, detail: str = "") -> str:
    return f"{subject} [{kind} {detail}]" if detail else f"{subject} [{kind}]"


def current_name(stored: str) -> str:
    """Return today's name for one that an earlier release stored. Today's come back unchanged."""
    kind = kind_of(stored)
    if kind != "host":
        return _with_masked_path(stored) if kind in {"limit", "path"} else stored
    # Release 0.1 took scrapy-zyte-api's label for a user's name. The checksum gives it away.
    if match := _LABELLED_SLOT_OF_0_1.fullmatch(stored):
        slot = f"zyte-api@{match[1]}"
        if zlib.crc32(slot.encode()) == int(match[2], 16):
            stored = slot
    return mask_slot(stored)


def current_rule_key(stored: str) -> str:
    return _with_masked_path(stored)


def _with_masked_path(name: str) -> str:
    host, slash, rest = name.partition("/")
    return host + mask_path(slash + rest)


def subject_of_rule(key: str) -> str:
    """Return the scope or the pattern that a rule is about. router.py describes rules."""
    return key.partition(" ")[2]


def is_limit_rule(key: str) -> bool:
    """Whether the operator set the rule. The crawl finds all other kinds itself."""
    return key.startswith("limit ")


@lru_cache(maxsize=1024)
def account_label(account: str) -> str:
    """People name an account by its API key, so only a hash of it is kept."""
    digest = hashlib.sha256(b"scrapy-pushback account " + account.encode(errors="replace"))
    return f" [account {digest.hexdigest()[:12]}]"


def account_label_in(name: str) -> str:
    label = _ACCOUNT.search(name)
    return label[0] if label else ""
