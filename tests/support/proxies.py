"""Real proxies, an HTTPS site and a real browser."""

import re
import socket
import ssl
import subprocess
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import quote

from tests.support.programs import require, running
from tests.support.site import Site, closed_port


@dataclass
class Tinyproxy:
    name: str
    port: int
    credentials: tuple
    process: subprocess.Popen
    log: Path

    @property
    def address(self):
        return f"http://127.0.0.1:{self.port}"

    @property
    def url(self):
        userinfo = ":".join(quote(part, safe="") for part in self.credentials)
        return self.address.replace("//", f"//{userinfo}@") if userinfo else self.address

    @property
    def requests(self):
        return re.findall(r"Request \(file descriptor \d+\): (\S+ \S+)", self.log.read_text())

    def stop(self):
        self.process.kill()
        self.process.wait()


@contextmanager
def tinyproxy(directory, name, *credentials):
    """It names itself to HTTP sites in a Via header, and can reach loopback only."""
    port, log, allowed = closed_port(), directory / f"{name}.log", directory / f"{name}.allowed"
    allowed.write_text("^127\\.0\\.0\\.\n")
    lines = [f"Port {port}", "Listen 127.0.0.1", f'ViaProxyName "{name}"', f'LogFile "{log}"']
    lines += [f'Filter "{allowed}"', "FilterDefaultDeny Yes", "LogLevel Connect"]
    if credentials:
        lines.append(f"BasicAuth {' '.join(credentials)}")
    config = directory / f"{name}.conf"
    config.write_text("\n".join(lines) + "\n")
    with running([require("tinyproxy"), "-d", "-c", str(config)], port) as process:
        proxy = Tinyproxy(name, port, credentials, process, log)
        yield proxy
        proxy.stop()


def header(hit, name):
    return {key.lower(): value for key, value in hit.headers.items()}.get(name)


def via(hit):
    """Return the name of the proxy that a hit came through, or "direct"."""
    return (header(hit, "via") or "1.1 direct").split()[1]


def dead_proxy():
    return f"http://127.0.0.1:{closed_port()}"


@contextmanager
def silent_proxy():
    """It takes connections, and never answers."""
    with socket.create_server(("127.0.0.1", 0)) as server:
        yield f"http://127.0.0.1:{server.getsockname()[1]}"


class SecureSite(Site):
    def __init__(self, directory, respond=None, **options):
        super().__init__("127.0.0.1", respond, **options)
        pem = directory / "site.pem"
        command = [require("openssl"), "req", "-x509", "-nodes", "-subj", "/CN=127.0.0.1"]
        command += ["-newkey", "ec", "-pkeyopt", "ec_paramgen_curve:prime256v1"]
        subprocess.run([*command, "-keyout", pem, "-out", pem], check=True, capture_output=True)
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        context.load_cert_chain(pem)
        self._server.socket = context.wrap_socket(self._server.socket, server_side=True)

    def url(self, path="/"):
        return super().url(path).replace("http:", "https:", 1)


def browser_settings():
    handler = "scrapy_playwright.handler.ScrapyPlaywrightDownloadHandler"
    offline = ["--disable-background-networking", "--disable-component-update", "--disable-sync"]
    return {
        "DOWNLOAD_HANDLERS": {"http": handler, "https": handler},
        "PLAYWRIGHT_LAUNCH_OPTIONS": {
            "executable_path": require("chromium"),
            "args": ["--disable-gpu", "--disable-quic", "--no-first-run", *offline],
        },
    }
