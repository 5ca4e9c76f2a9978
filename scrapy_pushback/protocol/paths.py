"""Which URLs of a site are of one kind, going by their paths."""

from __future__ import annotations

import re

from scrapy_pushback.protocol.keys import mask_path

# These begin all of a site's paths, and so tell none of them apart: /api/v2/, /en-gb/.
_COMMON_START = re.compile(
    r"(?:/(?:api|rest|v?[0-9][0-9.-]*|[a-z]{2}(?:[-_][a-z]{2})?)(?=/))*", re.IGNORECASE
)
_DIGIT = re.compile(r"[0-9]")
_LONGEST_PATH = 200
_MOST_SEGMENTS = 6


def section_of(path: str) -> str:
    """Return the start of a path up to its first telling segment, such as /api/v2/search."""
    start, segments = _split(path)
    return mask_path(f"{start}/{segments[0]}")


def templates_of(path: str) -> list[str]:
    """Return ever longer starts of a path, with * for each segment that looks like an id."""
    template, segments = _split(mask_path(path[:_LONGEST_PATH]))
    templates = []
    for segment in segments[:_MOST_SEGMENTS]:
        template += "/*" if _DIGIT.search(segment) else f"/{segment}"
        templates.append(template)
    return templates


def resource_of(path: str) -> str:
    """Return the start of a path up to its first id, such as /api/v2/channels/7, if it has one."""
    start, segments = _split(path)
    for count, segment in enumerate(segments[:_MOST_SEGMENTS], 1):
        if _DIGIT.search(segment):
            return mask_path("/".join([start, *segments[:count]]))
    return ""


def _split(path: str) -> tuple[str, list[str]]:
    path = path[:_LONGEST_PATH]
    start = _COMMON_START.match(path)
    assert start
    return start[0], path[start.end() + 1 :].split("/")
