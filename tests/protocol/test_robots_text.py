import pytest
from hypothesis import given
from hypothesis import strategies as st
from protego import Protego

from scrapy_pushback.protocol.robots_text import MAX_BYTES, Delays, Groups, clean


@pytest.mark.parametrize(
    ("lines", "seconds"),
    [
        ("Crawl-delay: 0.5", 0.5),
        ("Crawl-delay: 301", 301),
        ("Crawl-delay: 10s", 10),
        ("Crawl-delay: 1,5", 1.5),
        ("CRAWL DELAY : 2 seconds # be kind", 2),
        ("Request-rate: 1/10", 10),
        ("Request-rate: 10/1m", 6),
        ("Request-rate: 1/20 0800-1200\nRequest-rate: 1/5", 20),
        ("Crawl-delay: 3\nRequest-rate: 1/2", 3),
        ("Crawl-delay: 3\nUser-agent: other\nCrawl-delay: 9", 3),
        ("Crawl-delay: 3\nUser-agent: ourbot\nDisallow: /a", 0),
        ("Disallow:\nUser-agent: other\nUser-agent: OurBot\nCrawl-delay: 9", 9),
        ("Crawl-delay: 3\nUser-agent: *\nCrawl-delay: 1", 3),
    ],
)
def test_delay(lines, seconds):
    delays = Delays(f"User-agent: *\n{lines}")
    assert (delays.for_agent("ourbot/1.0"), delays.unreadable) == (seconds, [])


@pytest.mark.parametrize(
    "line", ["Crawl-delay: -1", "Crawl-delay: nan", "Request-rate: 0/10", "Request-rate: 5"]
)
def test_nonsense_is_reported_with_its_line(line):
    delays = Delays(f"User-agent: *\n{line}")
    assert (delays.for_agent("ourbot"), delays.unreadable) == (0, [(2, line)])


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
def test_files_as_editors_save_them(encoding, newline):
    body = f"uSER-aGENT: *{newline}crawl-DELAY: 2{newline}".encode(encoding)
    assert Delays(clean(body)).for_agent("ourbot") == 2


def test_the_cap_never_leaves_half_a_rule():
    body = b"#" * (MAX_BYTES - 9) + b"\nAllow: /only-this"
    assert "Allow" not in clean(body)


LINES = [f"User-agent: {name}" for name in ("*", "Our", "ourbot", "our*", "other", "")]
LINES += ["useragent ourbot", "Disallow: /", "Dissalow /a", "Allow: /a/b # c", "Disallow:", ""]
LINES += ["Sitemap: http://h/map", "Host: h", "Crawl-delay: 1", "Noindex: /", "we allow prose"]


@given(st.lists(st.sampled_from(LINES), max_size=12).map("\n".join))
def test_one_agents_part_says_what_the_whole_file_does(text):
    groups, whole = Groups(text), Protego.parse(text)
    for agent in ("OurBot/1.0", "our", "nobody"):
        part = Protego.parse(groups.text_for(groups.name_for(agent)))
        assert list(part.sitemaps) == list(whole.sitemaps)
        for url in ("http://h/", "http://h/a", "http://h/a/b"):
            assert part.can_fetch(url, agent) == whole.can_fetch(url, agent)
