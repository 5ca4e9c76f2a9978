"""Every Python example in the manual runs, and every link in it leads somewhere."""

import re
from pathlib import Path

import pytest
from scrapy import Spider
from scrapy.crawler import CrawlerRunner
from sybil import Sybil
from sybil.parsers.markdown import PythonCodeBlockParser

import scrapy_pushback
from scrapy_pushback.core.config import DEFAULTS
from tests.support.crawling import SETTINGS, crawl

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
every_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)


def examples_in(page):
    """Run a page's examples, each on its own, and yield the names that it defines."""
    document = Sybil([PythonCodeBlockParser()]).parse(page)
    for example in document:
        document.namespace.clear()
        example.evaluate()
        yield dict(document.namespace)


def classes_in(page, *, having):
    return [
        value
        for names in examples_in(page)
        for value in names.values()
        if isinstance(value, type) and value.__module__ == "builtins" and hasattr(value, having)
    ]


@every_page
def test_examples_run(page):
    assert len(list(examples_in(page))) == page.read_text().count("```python")


async def test_the_set_ups_turn_the_package_on(serve, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)  # An example may write a log.
    set_ups = [
        {name: value for name, value in names.items() if name.isupper()}
        for page in PAGES
        for names in examples_in(page)
        if "ADDONS" in names or "EXTENSIONS" in names
    ]
    assert len(set_ups) >= 2
    for settings in set_ups:
        spider = await crawl([serve().url()], **{"ADDONS": {}, **settings})
        assert spider.stats["pushback/answers/healthy"] == 1


async def test_the_spiders_hooks_recover_a_page(serve):
    block = '<form id="captcha"><p id="needs-javascript">unusual traffic</p></form>'
    spiders = [cls for page in PAGES for cls in classes_in(page, having="is_blocked")]
    assert spiders
    for example in spiders:
        assert issubclass(example, Spider)
        site = serve(lambda hit: block if hit.attempt == 1 else None)
        pages = []
        runner = CrawlerRunner(SETTINGS)
        await runner.crawl(example, start_urls=[site.url()], parse=pages.append)
        assert (len(site.hits), len(pages)) == (2, 1)


async def test_the_extension_collects_what_was_dropped(serve):
    (extension,) = classes_in(ROOT / "docs" / "decisions.md", having="on_decision")
    url = serve(403).url()
    spider = await crawl([url], EXTENSIONS={extension: 0}, RETRY_ENABLED=False)
    assert spider.crawler.get_extension(extension).urls == [url]


@every_page
def test_links_lead_somewhere(page):
    for target, _, anchor in (
        link.partition("#") for link in re.findall(r"\]\((?!https?:)([^)]+)\)", page.read_text())
    ):
        linked = page.parent / target if target else page
        assert linked.exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", linked.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", h).lower().replace(" ", "-") for h in headings]


def test_the_manual_has_every_setting_and_public_name():
    reference = (ROOT / "docs" / "settings.md").read_text()
    assert set(re.findall(r"^\| `(PUSHBACK_\w+)`", reference, re.MULTILINE)) == set(DEFAULTS)
    manual = "".join(page.read_text() for page in PAGES)
    assert [name for name in scrapy_pushback.__all__ if name not in manual] == []
