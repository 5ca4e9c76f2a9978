"""Read and check every setting once, at start-up."""

from __future__ import annotations

import codecs
import difflib
import logging
import math
import re
from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Any

from scrapy.settings import SETTINGS_PRIORITIES, BaseSettings, default_settings

from scrapy_pushback.pacing.records import Limits
from scrapy_pushback.protocol.domains import HOSTNAME, canonical_host
from scrapy_pushback.protocol.masking import slot_name

logger = logging.getLogger("scrapy_pushback.config")

DEFAULTS: dict[str, Any] = {
    "PUSHBACK_ENABLED": True,
    "PUSHBACK_OBSERVE": False,
    "PUSHBACK_BLOCK_BACKOFF": True,
    "PUSHBACK_BLOCK_CODES": (403, 444),
    "PUSHBACK_GIVE_UP_AFTER": 900,
    "PUSHBACK_MAX_BLOCKED_RETRIES": 3,
    "PUSHBACK_MAX_WAIT": 7200,
    "PUSHBACK_PROXIES": None,
    "PUSHBACK_ROTATE_SESSIONS": False,
    "PUSHBACK_REPLAY": None,
    "PUSHBACK_REDIS_URL": None,
    "PUSHBACK_REDIS_NAMESPACE": "pushback",
    "PUSHBACK_LOG": None,
    "PUSHBACK_CONTROL_REQUESTS": True,
    "PUSHBACK_LIMITS": {},
    "PUSHBACK_QUOTA_HEADERS": True,
    "PUSHBACK_REQUIRE_ROBOTS": True,
    "PUSHBACK_STATE": None,
    "PUSHBACK_SHARE": True,
    "PUSHBACK_MAX_LOST": None,
    "PUSHBACK_RETRY_LOST": False,
    "PUSHBACK_METRICS_PORT": None,
    "PUSHBACK_METRICS_HOST": "127.0.0.1",
}
SLOW_DOWN_RETRIES = 10

_FLAGS = {"true": True, "1": True, "false": False, "0": False}
_LIST_MEMBER = re.compile(r"""[^\s,"'\[\](){}]+""")
# Scrapy draws its jitter again whenever its timer fires, so its mean gap is about 1.22 delays. Ours
# only lengthens the delay, and the first figure gives that same mean. A project with a target
# concurrency has asked for whatever speed its delay allows.
_STOCK_JITTER, _JITTER_WITH_A_TARGET = 0.45, 0.1
_SLOT_KEYS = ("concurrency", "delay", "jitter", "randomize_delay")


@dataclass(frozen=True)
class RetryConfig:
    enabled: bool
    stock_times: int
    stock_codes: frozenset[int]
    blocked_times: int
    chosen: frozenset[str]
    """Which of the retry settings the user has set."""


@dataclass(frozen=True)
class Config:
    limits: Limits
    slot_limits: dict[str, Limits]
    total_concurrency: int
    block_codes: frozenset[int]
    retry: RetryConfig
    controls: bool
    requires_robots: bool
    has_target: bool
    """Whether the project asked for AutoThrottle's target concurrency, or left it to its cap."""
    slots_are_addresses: bool
    lying_hosts: frozenset[str] | None
    """The hosts whose quota headers are ignored, or None if all hosts' are."""
    debug: bool

    def trusts_quotas_of(self, host: str) -> bool:
        return self.lying_hosts is not None and host not in self.lying_hosts

    def describe(self) -> str:
        limits = self.limits
        jitter = f" (+0 to {limits.jitter:.0%})" if limits.delay and limits.jitter else ""
        slots = f"; {len(self.slot_limits)} DOWNLOAD_SLOTS differ" if self.slot_limits else ""
        start = f"at {max(limits.delay, min(limits.start_delay, limits.max_delay)):g} s"
        why = "" if self.has_target else " (your concurrency, since AutoThrottle is off)"
        return (
            f"each host's delay is at least {limits.delay:g} s{jitter}, starts "
            f"{start if limits.start_delay else 'from the latency of its first page'} "
            f"and adapts up to "
            f"{max(limits.delay, limits.max_delay):g} s; target concurrency "
            f"{limits.target_concurrency:g}{why}, at most {limits.concurrency} a host{slots}"
        )


def read_config(settings: BaseSettings, spider: object = None) -> Config:
    _warn_of_unknown_names(settings)
    limits = _read_limits(settings, spider)
    retry_settings = (
        "RETRY_TIMES",
        "RETRY_HTTP_CODES",
        "RETRY_PRIORITY_ADJUST",
        "PUSHBACK_MAX_BLOCKED_RETRIES",
    )
    slot_limits = _read_slots(settings, limits)
    if not _has_target(settings):
        limits = _at_full_concurrency(limits)
        slot_limits = {name: _at_full_concurrency(each) for name, each in slot_limits.items()}
    return Config(
        limits=limits,
        slot_limits=slot_limits,
        has_target=_has_target(settings),
        requires_robots=read_flag(settings, "PUSHBACK_REQUIRE_ROBOTS"),
        total_concurrency=read_count(settings, "CONCURRENT_REQUESTS"),
        block_codes=_read_codes(settings, "PUSHBACK_BLOCK_CODES", lowest=201),
        retry=RetryConfig(
            enabled=read_flag(settings, "RETRY_ENABLED"),
            stock_times=read_count(settings, "RETRY_TIMES"),
            stock_codes=_read_codes(settings, "RETRY_HTTP_CODES", lowest=100),
            blocked_times=read_count(settings, "PUSHBACK_MAX_BLOCKED_RETRIES"),
            chosen=frozenset(name for name in retry_settings if is_chosen(settings, name)),
        ),
        slots_are_addresses=bool(read_count(settings, "CONCURRENT_REQUESTS_PER_IP")),
        lying_hosts=_read_lying_hosts(settings),
        controls=read_flag(settings, "PUSHBACK_CONTROL_REQUESTS"),
        debug=read_flag(settings, "AUTOTHROTTLE_DEBUG"),
    )


def is_chosen(settings: BaseSettings, name: str) -> bool:
    """Whether the user gave a setting its value, as opposed to Scrapy's defaults."""
    is_given = (settings.getpriority(name) or 0) > SETTINGS_PRIORITIES["default"]
    return is_given and not _is_unset(settings, name)


def is_set(settings: BaseSettings, name: str) -> bool:
    """Whether a setting has a value. On the command line, None and False come as words."""
    return str(settings.get(name)).lower() not in {"none", "", "false", "0"}


def bad_setting(name: str, value: object, wanted: str) -> ValueError:
    return ValueError(f"{name} is {value!r}. Set it to {wanted}.")


def bad_dict(name: str, example: str) -> ValueError:
    """The value is not shown, since its keys may be secrets."""
    return ValueError(
        f"{name} can't be read. Set it to a dict, or with -s to JSON, as in {example}."
    )


def read_value(settings: BaseSettings, name: str) -> Any:
    """Return a setting's value, or its default if it is unset."""
    if not _is_unset(settings, name):
        return settings[name]
    if name in DEFAULTS:
        return DEFAULTS[name]
    default = vars(default_settings).get(name, 0)
    # To Scrapy, a flag of its own that is None is off.
    return False if isinstance(default, bool) else default


def read_flag(settings: BaseSettings, name: str) -> bool:
    return _flag(name, read_value(settings, name))


def read_count(settings: BaseSettings, name: str, least: int = 0) -> int:
    return _count(name, read_value(settings, name), least)


def read_number(settings: BaseSettings, name: str, *, positive: bool = False) -> float:
    return _number(name, read_value(settings, name), positive=positive)


def read_proxy_encoding(settings: BaseSettings) -> str:
    encoding: str = settings.get("HTTPPROXY_AUTH_ENCODING") or "utf-8"
    try:
        codecs.lookup(encoding)
    except LookupError:
        raise bad_setting("HTTPPROXY_AUTH_ENCODING", encoding, "latin-1 or utf-8") from None
    return encoding


def _read_limits(settings: BaseSettings, spider: object) -> Limits:
    delay = read_number(settings, "DOWNLOAD_DELAY")
    concurrency = read_count(settings, "CONCURRENT_REQUESTS_PER_DOMAIN", least=1)
    concurrency = read_count(settings, "CONCURRENT_REQUESTS_PER_IP") or concurrency
    # Newer Scrapy copies these spider attributes into the settings itself.
    if not hasattr(default_settings, "DOWNLOAD_DELAY_JITTER"):
        delay = _number("download_delay", getattr(spider, "download_delay", delay))
        attribute = "max_concurrent_requests"
        concurrency = _count(attribute, getattr(spider, attribute, concurrency), least=1)
    start_delay = read_number(settings, "AUTOTHROTTLE_START_DELAY")
    return Limits(
        delay=delay,
        jitter=_read_jitter(settings),
        concurrency=concurrency,
        # Unless the user has set it, a host starts from the latency of its first page.
        start_delay=start_delay if is_chosen(settings, "AUTOTHROTTLE_START_DELAY") else 0.0,
        max_delay=read_number(settings, "AUTOTHROTTLE_MAX_DELAY"),
        target_concurrency=read_number(settings, "AUTOTHROTTLE_TARGET_CONCURRENCY", positive=True),
        backoff=read_flag(settings, "PUSHBACK_BLOCK_BACKOFF"),
        max_wait=read_number(settings, "PUSHBACK_MAX_WAIT", positive=True),
        give_up_after=read_number(settings, "PUSHBACK_GIVE_UP_AFTER", positive=True),
        give_up_is_set=is_chosen(settings, "PUSHBACK_GIVE_UP_AFTER"),
    )


def _has_target(settings: BaseSettings) -> bool:
    return read_flag(settings, "AUTOTHROTTLE_ENABLED") or is_chosen(
        settings, "AUTOTHROTTLE_TARGET_CONCURRENCY"
    )


def _at_full_concurrency(limits: Limits) -> Limits:
    """A project that never used AutoThrottle kept this many requests open, so it still does."""
    return replace(limits, target_concurrency=float(limits.concurrency))


def _read_jitter(settings: BaseSettings) -> float:
    old, new = "RANDOMIZE_DOWNLOAD_DELAY", "DOWNLOAD_DELAY_JITTER"
    if not (is_chosen(settings, old) or is_chosen(settings, new)):
        return _JITTER_WITH_A_TARGET if _has_target(settings) else _STOCK_JITTER
    if new in settings and (settings.getpriority(new) or 0) >= (settings.getpriority(old) or 0):
        return read_number(settings, new)
    return 0.5 if read_flag(settings, old) else 0.0


def _read_lying_hosts(settings: BaseSettings) -> frozenset[str] | None:
    name = "PUSHBACK_QUOTA_HEADERS"
    value = read_value(settings, name)
    if str(value).lower() in _FLAGS:
        return frozenset() if _flag(name, value) else None
    hosts = list(map(str, list_in(value)))
    if not all(HOSTNAME.fullmatch(host) or host == "localhost" for host in hosts):
        raise bad_setting(name, value, 'True, False, or a list of hosts such as ["example.com"]')
    return frozenset(map(canonical_host, hosts))


def _read_slots(settings: BaseSettings, limits: Limits) -> dict[str, Limits]:
    try:
        entries = settings.getdict("DOWNLOAD_SLOTS")
        slots = {slot_name(key): dict(slot) for key, slot in entries.items()}
    except (TypeError, ValueError):
        example = '{"example.com": {"delay": 2, "concurrency": 1}}'
        raise bad_dict("DOWNLOAD_SLOTS", example) from None
    return {name: _slot(f"DOWNLOAD_SLOTS[{name!r}]", slots[name], limits) for name in slots}


def _slot(name: str, slot: dict[str, Any], limits: Limits) -> Limits:
    for key in slot.keys() - _SLOT_KEYS:
        nearest = difflib.get_close_matches(str(key), _SLOT_KEYS, n=1, cutoff=0)[0]
        logger.warning("%s[%r] has no effect. Did you mean %r?", name, key, nearest)
    jitter = limits.jitter
    if "randomize_delay" in slot:
        jitter = 0.5 if _flag(f"{name}['randomize_delay']", slot["randomize_delay"]) else 0.0
    return replace(
        limits,
        delay=_number(f"{name}['delay']", slot.get("delay", limits.delay)),
        jitter=_number(f"{name}['jitter']", slot.get("jitter", jitter)),
        concurrency=_count(
            f"{name}['concurrency']", slot.get("concurrency", limits.concurrency), least=1
        ),
    )


def _read_codes(settings: BaseSettings, name: str, lowest: int) -> frozenset[int]:
    value = read_value(settings, name)
    try:
        codes = frozenset(map(int, list_in(value)))
    except (TypeError, ValueError):
        codes = frozenset({0})
    if not all(lowest <= code <= 999 for code in codes):
        raise bad_setting(name, value, f"a list of HTTP statuses from {lowest} up, such as 403,503")
    return codes


def list_in(value: object) -> list[Any]:
    """Read a list. On the command line it is text, with or without brackets and quotes."""
    if isinstance(value, Iterable) and not isinstance(value, str):
        return [member.strip() if isinstance(member, str) else member for member in value]
    return _LIST_MEMBER.findall(str(value))


def _is_unset(settings: BaseSettings, name: str) -> bool:
    """`-s` makes a word of None."""
    return str(settings.get(name)).lower() == "none"


def _flag(name: str, value: object) -> bool:
    word = str(False if value is None else value).lower()
    if word not in _FLAGS:
        raise bad_setting(name, value, "True or False")
    return _FLAGS[word]


def _number(name: str, value: Any, *, positive: bool = False) -> float:
    try:
        number = float(value)
    except (TypeError, ValueError):
        number = math.nan
    if not 0 <= number < math.inf or (positive and not number):
        raise bad_setting(name, value, "a number above 0" if positive else "a number, 0 or more")
    return number


def _count(name: str, value: Any, least: int) -> int:
    try:
        number = float(value)
    except (TypeError, ValueError):
        number = math.nan
    if not number.is_integer() or number < least:
        raise bad_setting(name, value, f"a whole number, {least} or more")
    return int(number)


def _warn_of_unknown_names(settings: BaseSettings) -> None:
    for name in settings:
        if isinstance(name, str) and name.startswith("PUSHBACK_") and name not in DEFAULTS:
            nearest = difflib.get_close_matches(name, DEFAULTS, n=1, cutoff=0)[0]
            logger.warning("%s is not a setting and has no effect. Did you mean %s?", name, nearest)
