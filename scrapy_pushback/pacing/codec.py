"""Building blocks for a stored form: each turns one kind of value into JSON values and back.

Both directions take an `offset`, the seconds by which the stored clock is ahead of ours.
Loading checks what it reads, and raises ValueError for a value of the wrong kind.
"""

from __future__ import annotations

import base64
import math
import struct
from array import array
from collections.abc import Callable, Mapping
from enum import Enum
from operator import attrgetter
from typing import Any, NamedTuple


class Codec(NamedTuple):
    dump: Callable[[Any, float], Any]
    load: Callable[[Any, float], Any]


Fields = Mapping[str, tuple[str, Codec]]
"""Each stored key, with the attribute that it holds (a dotted path) and that value's codec."""


def _checked(value: Any, *kinds: type) -> Any:
    if type(value) not in kinds or (type(value) is float and math.isnan(value)):
        raise ValueError(f"expected {kinds[0].__name__}, found {value!r:.40}")
    return value


def _plain(*kinds: type) -> Codec:
    return Codec(lambda value, _: value, lambda value, _: _checked(value, *kinds))


NUMBER = _plain(float, int)
COUNT = _plain(int)
FLAG = _plain(bool)
TEXT = _plain(str)
TIME = Codec(
    lambda value, offset: value and value + offset,
    lambda value, offset: _checked(value, float, int) and value - offset,
)
"""Seconds since the epoch. 0 stands for "never" on every clock."""


def _load_bytes(text: Any, offset: float) -> bytearray:
    return bytearray(base64.b64decode(_checked(text, str), validate=True))


def _dump_times(times: array[float], offset: float) -> list[Any]:
    return [offset, base64.b64encode(struct.pack(f"<{len(times)}d", *times)).decode()]


def _load_times(saved: Any, offset: float) -> array[float]:
    written, packed = row(NUMBER, BYTES).load(saved, offset)
    if len(packed) % 8:
        raise ValueError("expected times of 8 bytes each")
    shift = written - offset
    return array("d", [each + shift for each in struct.unpack(f"<{len(packed) // 8}d", packed)])


BYTES = Codec(lambda value, _: base64.b64encode(value).decode(), _load_bytes)
TIMES = Codec(_dump_times, _load_times)
"""Many times, packed as they are, after the offset that puts them on the stored clock."""


def optional(codec: Codec) -> Codec:
    return Codec(
        lambda value, offset: None if value is None else codec.dump(value, offset),
        lambda value, offset: None if value is None else codec.load(value, offset),
    )


def choice(kind: type[Enum]) -> Codec:
    return Codec(lambda value, _: value.value, lambda value, _: kind(value))


def sequence(codec: Codec, build: Callable[[list[Any]], Any] = list) -> Codec:
    return Codec(
        lambda items, offset: [codec.dump(item, offset) for item in items],
        lambda items, offset: build([codec.load(item, offset) for item in _checked(items, list)]),
    )


def row(*codecs: Codec) -> Codec:
    """A tuple of fixed length."""
    return Codec(
        lambda items, offset: [c.dump(i, offset) for c, i in zip(codecs, items, strict=True)],
        lambda items, offset: tuple(
            c.load(i, offset) for c, i in zip(codecs, _checked(items, list), strict=True)
        ),
    )


def mapping(codec: Codec) -> Codec:
    """A dict whose keys are strings."""
    return Codec(
        lambda items, offset: {key: codec.dump(item, offset) for key, item in items.items()},
        lambda items, offset: {
            key: codec.load(item, offset) for key, item in _checked(items, dict).items()
        },
    )


def record(build: Callable[..., Any], fields: Fields) -> Codec:
    """An object that `build` makes from its attributes, given as keywords."""

    def load(saved: Any, offset: float) -> Any:
        values = load_fields(fields, saved, offset)
        try:
            return build(**{fields[key][0]: value for key, value in values.items()})
        except TypeError:
            raise ValueError(f"expected the keys {', '.join(fields)}") from None

    return Codec(lambda value, offset: dump_fields(fields, value, offset), load)


def dump_fields(fields: Fields, owner: object, offset: float) -> dict[str, Any]:
    return {
        key: codec.dump(attrgetter(path)(owner), offset) for key, (path, codec) in fields.items()
    }


def load_fields(fields: Fields, saved: Any, offset: float) -> dict[str, Any]:
    """Return the values by their stored keys. Unknown and missing keys are passed over."""
    _checked(saved, dict)
    return {
        key: codec.load(saved[key], offset) for key, (_, codec) in fields.items() if key in saved
    }


def set_fields(fields: Fields, owner: object, values: Mapping[str, Any]) -> None:
    for key, value in values.items():
        parent, _, name = fields[key][0].rpartition(".")
        setattr(attrgetter(parent)(owner) if parent else owner, name, value)
