"""Run `scrapy pushback hosts` and `scrapy pushback forget`. Each returns its exit code."""

from __future__ import annotations

import sys
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, suppress
from pathlib import Path
from typing import Any, Protocol
from urllib.parse import urlsplit

from scrapy.exceptions import UsageError

from scrapy_pushback.core import clock
from scrapy_pushback.core.scopes.names import current_name, host_of, kind_of, subject_of_rule
from scrapy_pushback.core.storage.entries import KINDS, ScopeStore, entries_of
from scrapy_pushback.core.storage.listing import describe
from scrapy_pushback.protocol.domains import canonical_host
from scrapy_pushback.protocol.masking import slot_name

_NOTHING_FOUND, _FAILED = 1, 2


class Place(Protocol):
    """Somewhere that paces are kept. Its methods raise ValueError with a message for the user."""

    @property
    def title(self) -> str: ...

    def entries(self) -> Iterable[tuple[str, str, Any]]:
        """Return the kind (``pace``, ``budget`` or ``rule``), name and stored form of each."""

    def forget(self, matches: Callable[[str], bool]) -> int:
        """Remove the entries of the scopes whose names match, and return how many there were."""


class FilePlace(ABC):
    """A place that is a store in a file. Looking at it does not create it."""

    path: Path
    title: str

    @abstractmethod
    def opened(self) -> AbstractContextManager[ScopeStore]: ...

    def entries(self) -> Iterator[tuple[str, str, Any]]:
        if self.path.exists():
            with self.opened() as store:
                for kind in KINDS:
                    for name, entry in entries_of(store, kind):
                        value = entry.value
                        with suppress(ValueError):  # The listing says what is wrong with it.
                            value = entry.on_our_clock(kind)
                        yield kind, name, value

    def forget(self, matches: Callable[[str], bool]) -> int:
        if not self.path.exists():
            return 0
        with self.opened() as store, store.transaction():
            found = [
                (kind, name)
                for kind in KINDS
                for name in store.names(kind)
                if matches(subject_of_rule(name) if kind == "rule" else name)
            ]
            for kind, name in found:
                store.delete(kind, name)
        return len(found)


def run_hosts(places: Sequence[Callable[[], Place]]) -> int:
    def show(place: Place) -> None:
        lines = describe(place.entries(), clock.now())
        print(f"{place.title}:", *(lines or ["nothing is remembered"]), sep="\n  ")

    return _in_each(places, show)


def remembered_of(places: Sequence[Callable[[], Place]], host: str) -> Iterator[str]:
    """Yield the lines that `hosts` has for one host, or why a place can't be read."""
    for place in places:
        try:
            entries = [each for each in place().entries() if host_of(each[1]) == host]
        except ValueError as error:
            yield f"unknown: {error}"
        else:
            yield from describe(entries, clock.now())


def run_forget(places: Sequence[Callable[[], Place]], typed: str) -> int:
    host, counts = _host_in(typed), []
    # A name as `hosts` prints it stands for that scope alone.
    is_scope = kind_of(typed) != "host"
    # What was typed may also be a slot, or hold a key.
    masked = current_name(typed) if is_scope else slot_name(typed)

    def matches(name: str) -> bool:
        if name in {typed, masked}:
            return True
        return not is_scope and host_of(name).removeprefix("*.") == host

    def forget(place: Place) -> None:
        counts.append(place.forget(matches))
        print(f"{place.title}: {'forgot' if counts[-1] else 'has nothing on'} {masked}")

    return _in_each(places, forget) or (0 if any(counts) else _NOTHING_FOUND)


def _host_in(typed: str) -> str:
    """People also paste a URL or a pattern, or type a name in another spelling."""
    text = typed.strip().removeprefix("*.")
    try:
        return canonical_host(urlsplit(text if "://" in text else f"//{text}").netloc) or text
    except ValueError:
        return text


def _in_each(places: Sequence[Callable[[], Place]], action: Callable[[Place], None]) -> int:
    """A place that can't be used does not keep us from the others."""
    if not places:
        raise UsageError(
            "nothing is remembered without PUSHBACK_STATE, JOBDIR or PUSHBACK_REDIS_URL. Run "
            "this in the project, name a --spider, or give one of them with -s",
            print_help=False,
        )
    code = 0
    with suppress(BrokenPipeError):
        for place in places:
            try:
                action(place())
            except ValueError as error:
                print(f"scrapy pushback: {error}", file=sys.stderr)
                code = _FAILED
    return code
