"""The decision log on disk: JSON Lines, each of which begins with the format's version.

docs/decisions.md describes the records. Within a version, fields and types are only added.
"""

from __future__ import annotations

import codecs
import gzip
import io
import json
import logging
import os
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

logger = logging.getLogger(__name__)

VERSION = 1
_VERSION_KEY = "pushback"
_OPENING = f'{{"{_VERSION_KEY}"'.encode()
_BATCH = 200
_LONGEST_LINE = 4 * 1024 * 1024
# A log may begin with a torn line. A file that begins with this many bad lines is not a log.
_FOREIGN_LINES = 20

NEXT_FILE: dict[str, Any] = {}
"""Among the records of several logs, this object stands before each file's."""

_encode = json.JSONEncoder(separators=(",", ":")).encode


class BadLog(Exception):
    """A log cannot be read or written. The message is meant for the user."""


class LogWriter:
    """Appends whole lines in small batches, so that a kill can tear only the last."""

    def __init__(self, path: Path, error_level: int = logging.ERROR) -> None:
        self._error_level = error_level
        self._path = path.absolute()
        self._lines: list[str] = []
        self._is_failing = False
        path.parent.mkdir(parents=True, exist_ok=True)
        with path.open("a+b") as file:
            file.seek(0)
            if not _OPENING.startswith(file.read(len(_OPENING)).rstrip(b"\n")):
                raise BadLog("it holds something else")
        self._may_be_torn = True

    def add(self, kind: str, time: float, **fields: object) -> None:
        record = {_VERSION_KEY: VERSION, "type": kind, "time": round(time, 3), **fields}
        self._lines.append(_encode(record))
        if len(self._lines) >= _BATCH:
            self.flush()

    def flush(self) -> None:
        if not self._lines:
            return
        lines, self._lines = self._lines, []
        try:
            self._append("\n".join([*lines, ""]).encode())
        except OSError as error:
            if not self._is_failing:
                message = "The crawl goes on, but PUSHBACK_LOG is losing records: %s"
                logger.log(self._error_level, message, error)
            self._is_failing = self._may_be_torn = True

    def _append(self, data: bytes) -> None:
        # The file is opened for each batch, so that it can be rotated during a crawl.
        with self._path.open("a+b") as file:
            if self._may_be_torn and file.tell():
                file.seek(-1, os.SEEK_END)
                data = data if file.read(1) == b"\n" else b"\n" + data
            file.write(data)
        self._may_be_torn = False


def read_log(path: Path) -> Iterator[dict[str, Any] | None]:
    """Yield each record, and None for each line that is torn or is not ours."""
    has_records, number = False, 0
    for number, line in enumerate(_lines(path), 1):
        record = _parse(line)
        if record is None and not has_records and number >= _FOREIGN_LINES:
            break
        if record and record[_VERSION_KEY] > VERSION:
            raise BadLog(
                f"{path} is in format {record[_VERSION_KEY]}, and this release reads up to "
                f"{VERSION}. Upgrade scrapy-pushback."
            )
        if record and not has_records:
            # The lines before it are passed on only now that the file is known to be a log.
            has_records = True
            yield from [None] * (number - 1)
        if has_records:
            yield record
    if not has_records:
        raise BadLog(
            f"{path} is {'not a decision log' if number else 'empty'}. "
            "Crawl with -s PUSHBACK_LOG=decisions.jsonl to get one."
        )


def _parse(line: str) -> dict[str, Any] | None:
    try:
        record = json.loads(line.lstrip("\ufeff"))
    except (ValueError, RecursionError):
        return None
    return record if isinstance(record, dict) and type(record.get(_VERSION_KEY)) is int else None


def _lines(path: Path) -> Iterator[str]:
    try:
        with path.open("rb") as raw:
            file: Any = gzip.GzipFile(fileobj=raw) if raw.peek(2).startswith(b"\x1f\x8b") else raw
            # PowerShell's > writes UTF-16.
            is_wide = file.peek(2).startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
            with io.TextIOWrapper(file, "utf-16" if is_wide else "utf-8", "replace") as text:
                while line := text.readline(_LONGEST_LINE):
                    if not line.isspace():
                        yield line
    except (OSError, EOFError, zlib.error) as error:
        raise BadLog(f"Cannot read {path}: {getattr(error, 'strerror', None) or error}.") from None
