"""Real servers for the tests."""

import os
import shutil
import socket
import subprocess
from contextlib import contextmanager

import pytest

from tests.support.process import wait_until
from tests.support.site import closed_port


def require(program):
    """Return a program's path. Without it a test is skipped, except in CI."""
    path = shutil.which(program, path=f"{os.environ['PATH']}{os.pathsep}/usr/sbin")
    if path is None:
        (pytest.fail if os.environ.get("CI") else pytest.skip)(f"{program} is not installed")
    return path


@contextmanager
def running(command, port):
    """Run a server for the length of the block, which begins once it listens on `port`."""
    process = subprocess.Popen(command)
    try:
        wait_until(lambda: _is_listening(port) or process.poll() is not None)
        assert process.poll() is None, f"{command[0]} did not start"
        yield process
    finally:
        process.terminate()
        process.wait()


@contextmanager
def nginx(directory, upstream, zone, limit):
    """Put nginx in front of a site. Yields its URL and a function for the statuses it gave."""
    port, log = closed_port(), directory / "access.log"
    temporary = "".join(
        f"{kind}_temp_path {directory};"
        for kind in ("client_body", "proxy", "fastcgi", "uwsgi", "scgi")
    )
    (directory / "nginx.conf").write_text(f"""
        daemon off; master_process off; pid {directory}/nginx.pid; error_log /dev/null;
        events {{}}
        http {{
            {temporary}
            log_format status $status; access_log {log} status;
            {zone};
            server {{
                listen 127.0.0.1:{port};
                location / {{ {limit}; proxy_pass {upstream.url("")}; }}
            }}
        }}
    """)
    with running([require("nginx"), "-e", "stderr", "-c", str(directory / "nginx.conf")], port):
        yield f"http://127.0.0.1:{port}", lambda: [int(line) for line in log.read_text().split()]


def _is_listening(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0
