"""Read and edit Scrapy's component settings, keeping the user's own entries."""

from __future__ import annotations

from typing import Any

from scrapy.settings import BaseSettings
from scrapy.utils.misc import load_object

MIDDLEWARES = "DOWNLOADER_MIDDLEWARES"


def listed(settings: BaseSettings, setting: str, component: type) -> dict[Any, Any]:
    """Return the entries for `component` and its subclasses, disabled ones included."""
    entries = {**settings.getdict(f"{setting}_BASE"), **settings.getdict(setting)}
    found = {key: cls for key in entries if (cls := _load(key)) and issubclass(cls, component)}
    # A class may be listed under two names, and then the user's entry comes last.
    last = {cls: key for key, cls in found.items()}
    return {key: entries[key] for key in last.values()}


def position(settings: BaseSettings, setting: str, component: type) -> Any:
    """Return where `component` or a subclass is enabled, or None."""
    places = listed(settings, setting, component).values()
    return max((place for place in places if place is not None), default=None)


def is_enabled_as_is(settings: BaseSettings, setting: str, component: type) -> bool:
    """Whether `component` itself is enabled, as opposed to a subclass."""
    entries = listed(settings, setting, component)
    return any(_load(key) is component and place is not None for key, place in entries.items())


def add_component(settings: BaseSettings, setting: str, component: type, place: float) -> None:
    """Enable `component`, unless the user has placed, subclassed or disabled it."""
    if not listed(settings, setting, component):
        _set_entry(settings, setting, _path(component), place)


def enable_component(settings: BaseSettings, setting: str, component: type, place: float) -> None:
    """Enable `component` itself, under the name by which the user has disabled it."""
    keys = [key for key in listed(settings, setting, component) if _load(key) is component]
    _set_entry(settings, setting, keys[0] if keys else _path(component), place)


def add_outermost(settings: BaseSettings, setting: str, component: type) -> None:
    """Enable a middleware nearer to the engine than all others."""
    places = [*settings.getdict(f"{setting}_BASE").values(), *settings.getdict(setting).values()]
    add_component(settings, setting, component, min(p for p in places if p is not None) - 1)


def remove_component(settings: BaseSettings, setting: str, component: type) -> Any:
    """Disable `component` itself, not its subclasses. Return where it was, or None."""
    place = None
    for key, value in listed(settings, setting, component).items():
        if _load(key) is component and value is not None:
            place = value
            _set_entry(settings, setting, key, None)
    return place


def override(settings: BaseSettings, setting: str, value: object) -> None:
    """Set a value at whatever priority the current one has."""
    settings.set(setting, value, settings.getpriority(setting) or 0)


def _set_entry(settings: BaseSettings, setting: str, key: Any, place: float | None) -> None:
    override(settings, setting, {**settings.getdict(setting), key: place})


def _path(component: type) -> str:
    """Return the name that Scrapy is to log, which outlasts a move of the class."""
    own_path: str = vars(component).get("released_path", "")
    return own_path or f"{component.__module__}.{component.__qualname__}"


def _load(key: Any) -> type | None:
    try:
        loaded = load_object(key)
    except (ImportError, NameError, TypeError, ValueError):
        return None  # Scrapy reports a bad entry itself, if it is enabled.
    return loaded if isinstance(loaded, type) else None


def http_handler_names(settings: BaseSettings) -> set[str]:
    """Return the class names of the crawl's own HTTP download handlers, and of their bases."""
    handlers = settings.getdict("DOWNLOAD_HANDLERS")
    classes = (_load(handlers[scheme]) for scheme in ("http", "https") if handlers.get(scheme))
    return {base.__name__ for cls in classes if cls for base in cls.__mro__}
