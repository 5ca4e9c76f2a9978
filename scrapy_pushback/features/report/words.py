"""Put numbers and causes into words, the same way in the log, the summary and the page."""

from __future__ import annotations

_BOUNDS = {
    "robots": "robots.txt",
    "fixed_delay": "the fixed delay",
    "start_delay": "the start delay",
    "latency": "latency",
    "autothrottle": "AutoThrottle",
    "concurrency": "the host's concurrency",
    "learned_limit": "a learned limit",
    "learned_concurrency": "a learned connection cap",
    "server_queue": "a queue at the server",
    "stated_limit": "a stated limit",
    "quota": "a quota",
    "hold": "a hold",
    "backoff": "backoff",
    "answer": "waiting for an answer",
    "total_concurrency": "the crawl's concurrency",
    "crawl": "the crawl's own work",
}
_UNITS: dict[float, str] = {1: "a second", 60: "a minute", 3600: "an hour", 86400: "a day"}
_CAUSES = {
    "challenge": "a challenge page",
    "is_blocked": "a block page",
    "timeout": "timed out",
    "connection": "the connection failed",
    "dns": "the name did not resolve",
    "proxy": "the proxy failed",
    "gave_up": "the host kept failing",
    "max_wait": "a wait longer than PUSHBACK_MAX_WAIT",
    "robots_unavailable": "robots.txt could not be read",
    "robots_forbidden": "forbidden by robots.txt",
    "no_proxy": "no proxy was left",
    "network": "our own network was down",
    "redirect_loop": "a redirect loop",
    "filtered": "a redirect that was filtered out",
    "storage": "the file could not be written",
    "crash": "the request crashed the process",
    "error": "an error",
    "closing": "the crawl was closing",
    "not_recorded": "not in the recording",
}


def cause_words(cause: str) -> str:
    return _CAUSES.get(cause) or cause.replace("http_", "HTTP ", 1)


def bound_words(bound: str | None) -> str:
    return _BOUNDS.get(bound, bound) if bound else "-"


def duration(seconds: float) -> str:
    if seconds < 100:
        return f"{number(seconds)} s"
    minutes = round(seconds / 60)
    if minutes < 10:
        return "{} min {} s".format(*divmod(round(seconds), 60))
    return f"{minutes} min" if minutes < 100 else "{:,} h {} min".format(*divmod(minutes, 60))


def pace_words(gap: float) -> str:
    if gap < 1e-6:
        return "-"
    return f"{number(1 / gap)}/s" if gap <= 1 else f"1 in {duration(gap)}"


def rate_words(requests: int, seconds: float) -> str:
    unit = _UNITS.get(seconds)
    return f"{requests:,} {unit or f'in {duration(seconds)}'}"


def number(value: float) -> str:
    return f"{value:,.0f}" if value >= 9.95 else f"{value:.2g}"


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def joined(parts: list[str]) -> str:
    return f"{', '.join(parts[:-1])} and {parts[-1]}" if len(parts) > 1 else "".join(parts)


def printable(text: str) -> str:
    """Spell out control characters, which a terminal or a browser would act on."""
    if text.isprintable():
        return text
    return "".join(each if each.isprintable() else ascii(each)[1:-1] for each in text)
