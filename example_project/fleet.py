"""Crawl the bundled shop with three workers at once: each on its own, then as a fleet.

It needs `redis-server` and the `redis` extra: `pip install ".[redis]"`.
"""

from __future__ import annotations

import shutil
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from shop import CRAWL_DELAY, RATE, Shop

WORKERS = 3
SECONDS = 25


@contextmanager
def redis_server(directory: str) -> Iterator[str]:
    socket = Path(directory, "redis.sock")
    command = ["redis-server", "--port", "0", "--unixsocket", str(socket), "--save", ""]
    with subprocess.Popen(command, cwd=directory, stdout=subprocess.DEVNULL) as server:
        try:
            while not socket.exists() and server.poll() is None:
                time.sleep(0.05)
            yield f"unix://{socket}"
        finally:
            server.terminate()


def crawl(*settings: str) -> dict[str, int]:
    with Shop() as shop, tempfile.TemporaryDirectory() as directory:
        threading.Thread(target=shop.serve_forever, daemon=True).start()
        command = [sys.executable, "-m", "scrapy", "crawl", "books", "-a", f"shop={shop.url}"]
        settings += (f"CLOSESPIDER_TIMEOUT={SECONDS}", "LOG_LEVEL=WARNING")
        command += [f"--set={setting}" for setting in settings]
        feeds = [Path(directory, f"{number}.jsonl") for number in range(WORKERS)]
        project = Path(__file__).parent
        workers = [subprocess.Popen([*command, "-o", str(feed)], cwd=project) for feed in feeds]
        if any([worker.wait() for worker in workers]):  # noqa: C419 - wait for all of them
            sys.exit("A worker failed.")
        shop.shutdown()
        pages = sum(len(feed.read_text().splitlines()) for feed in feeds)
    return {"pages": pages, "refused": shop.refused, "inside the Crawl-delay": shop.too_early}


def main() -> None:
    if not shutil.which("redis-server"):
        sys.exit("This example needs redis-server. On Debian: apt-get install redis-server")
    print(f"A shop with Crawl-delay {CRAWL_DELAY} and an unstated limit of {RATE}/s.")
    print(f"{WORKERS} workers crawl it for {SECONDS} s, each on its own...", flush=True)
    alone = crawl()
    print("...and with PUSHBACK_REDIS_URL set.", flush=True)
    with tempfile.TemporaryDirectory() as directory, redis_server(directory) as url:
        fleet = crawl(f"PUSHBACK_REDIS_URL={url}")
    print(f"\n{'':24}{'on their own':>14}{'as a fleet':>14}")
    for row in alone:
        print(f"{row:24}{alone[row]:>14}{fleet[row]:>14}")


if __name__ == "__main__":
    main()
