"""Open the port that Prometheus scrapes."""

from __future__ import annotations

import errno
import re
from wsgiref.simple_server import WSGIServer

from prometheus_client import CollectorRegistry, start_wsgi_server
from scrapy.settings import BaseSettings

from scrapy_pushback.core.config import bad_setting, list_in, read_value

_PORT, _HOST = "PUSHBACK_METRICS_PORT", "PUSHBACK_METRICS_HOST"
_PORTS = re.compile(r"(\d{1,5})(?:(?:,|,?-,?)(\d{1,5}))?")


def listen(settings: BaseSettings, registry: CollectorRegistry) -> WSGIServer:
    """Serve `registry` from a thread, on the first free port of those that the user named."""
    host, ports = read_value(settings, _HOST), _read_ports(settings[_PORT])
    local_address = 'an address of this machine, such as "127.0.0.1", or "0.0.0.0" for all of them'
    if not isinstance(host, str) or not host.strip():
        raise bad_setting(_HOST, host, local_address)
    for port in ports:
        try:
            return start_wsgi_server(port, host.strip("[] "), registry)[0]
        except PermissionError:
            raise bad_setting(_PORT, settings[_PORT], "a port that this user may open") from None
        except (OSError, UnicodeError) as error:
            if getattr(error, "errno", None) != errno.EADDRINUSE:
                raise bad_setting(_HOST, host, f"{local_address} ({error})") from None
    busy = "that port is" if len(ports) == 1 else "all of those ports are"
    raise ValueError(
        f"{_PORT} is {settings[_PORT]!r}, but {busy} in use on {host}. Set it to a free port, "
        f"or to a range with a port for each crawl that runs at once, such as [9410, 9419]."
    )


def _read_ports(value: object) -> range:
    """Read a port, or the first and last of a range, as Python or the command line gives them."""
    if match := _PORTS.fullmatch(",".join(map(str, list_in(value)))):
        first, last = int(match[1]), int(match[2] or match[1])
        if 0 < first <= last <= 65535:
            return range(first, last + 1)
    raise bad_setting(_PORT, value, "a port such as 9410, or a range such as [9410, 9419]")
