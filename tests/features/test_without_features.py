"""The core knows no feature, so a copy of the package crawls with any feature's folder deleted."""

import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import scrapy_pushback

PACKAGE = Path(scrapy_pushback.__file__).parent
FEATURES = sorted(path.parent.name for path in PACKAGE.glob("features/*/__init__.py"))
PROGRAM = """
import sys
import scrapy_pushback
from scrapy import Spider
from scrapy.crawler import CrawlerProcess

class Pages(Spider):
    name, start_urls = "pages", sys.argv[1:]

    def parse(self, response):
        print(response.url)

print(scrapy_pushback.__file__)
process = CrawlerProcess({"ADDONS": {"scrapy_pushback.Addon": 100}, "LOG_LEVEL": "WARNING",
    "TELNETCONSOLE_ENABLED": False, "REMOTE_CONTROL_ENABLED": False,
    "AUTOTHROTTLE_MAX_DELAY": 0.1})
process.crawl(Pages)
process.start()
"""


@pytest.mark.parametrize("feature", FEATURES)
def test_a_crawl_recovers_its_pages_without(feature, serve, tmp_path):
    copy = shutil.copytree(PACKAGE, tmp_path / PACKAGE.name)
    shutil.rmtree(copy / "features" / feature)
    # Scrapy would not retry this by itself.
    site = serve(lambda hit: 403 if hit.number == 2 else None)
    command = [sys.executable, "-c", PROGRAM, *site.urls(3)]
    result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=True)

    package, *pages = result.stdout.splitlines()
    assert Path(package).parent.samefile(copy)
    assert sorted(pages) == site.urls(3)
    assert "ERROR" not in result.stderr
    assert ("is not installed" in result.stderr) == (feature == "report")
