import json
import runpy
import subprocess
import sys
import threading
from pathlib import Path

import pytest

from tests.support.proxies import browser_settings

PROJECT = Path(__file__).parents[3] / "example_project"


@pytest.mark.slow
def test_the_example_uses_the_browser_only_where_it_must(tmp_path, proxy):
    pytest.importorskip("scrapy_playwright")
    launch = json.dumps(browser_settings()["PLAYWRIGHT_LAUNCH_OPTIONS"])
    feed, only = tmp_path / "books.json", proxy("only")
    with runpy.run_path(str(PROJECT / "shop.py"))["Shop"]() as shop:
        threading.Thread(target=shop.serve_forever, daemon=True).start()
        command = [sys.executable, "-m", "scrapy", "crawl", "rare_books", "-a", f"shop={shop.url}"]
        command += ["-o", feed, "-s", f"PLAYWRIGHT_LAUNCH_OPTIONS={launch}"]
        subprocess.run([*command, "-s", f"PUSHBACK_PROXIES={only.url}"], cwd=PROJECT, check=True)
        shop.shutdown()
    books = {item["title"]: item["browser"] for item in json.loads(feed.read_text())}
    assert books == {"Book 1": False, "Rare book 1": True, "Rare book 2": True}
    assert only.requests.count(f"GET {shop.url}rare/1") >= 2
