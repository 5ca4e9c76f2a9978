import json
import traceback

import pytest

from scrapy_pushback.features.proxies.proxy_list import read_proxies
from scrapy_pushback.protocol.proxy_url import Proxy, parse_proxy
from tests.support.crawling import crawl

A, B, C = "http://a.example:1", "http://b.example:2", "http://c.example:3"


def addresses(value):
    return [[proxy.url for proxy in tier] for tier in read_proxies(value)]


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("a.example:1", (A,)),
        ("HTTP://A.example:1/", (A,)),
        ("https://a.example", ("https://a.example:443",)),
        ("[::1]:8080:ann:pw", ("http://[::1]:8080", "ann", "pw")),
        ("ann:pw@a.example:1", (A, "ann", "pw")),
        ("http://key:@a.example:1", (A, "key", "")),
        ("http://ann%40work:p%3Aw@a.example:1", (A, "ann@work", "p:w")),
        ("http://ann:p@s/s#?:d@a.example:1", (A, "ann", "p@s/s#?:d")),
        ("http://ann:12:x:y@a.example:1", (A, "ann", "12:x:y")),
        ("a.example:1:ann:p%40 s:s#", (A, "ann", "p%40 s:s#")),
        ("a.example:1:ann:p@ss:12", (A, "ann", "p@ss:12")),
        ("http://a.example:1:ann:p@ss", (A, "ann", "p@ss")),
    ],
)
def test_forms_of_a_line(line, expected):
    assert parse_proxy(line) == Proxy(*expected)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
def test_files_as_people_save_them(tmp_path, encoding, newline):
    lines = ["a.example:1:ann:pä#ss  # main", "", "  # spare", f'"{B}"', f"\t{B} "]
    (path := tmp_path / "list").write_bytes(newline.join(lines).encode(encoding))
    assert read_proxies(path) == [[Proxy(A, "ann", "pä#ss"), Proxy(B)]]


def test_forms_of_the_setting(tmp_path):
    (path := tmp_path / "list.txt").write_text(f"{A}\n{B}\n")
    for value in ([A, B], f"{A}, {B}", json.dumps([A, B]), str(path), [path]):
        assert addresses(value) == [[A, B]]
    for value in ([[A, B], [C]], [[path], C], json.dumps([[A, B], [C]]), {"x": path, "y": [C]}):
        assert addresses(value) == [[A, B], [C]]
    assert read_proxies("http://ann:p,w@a.example:1") == [[Proxy(A, "ann", "p,w")]]
    assert addresses(None) == addresses("") == []


@pytest.mark.parametrize(
    "line",
    [
        "a.example:port:ann:hunter2",
        "a.example:99999:ann:hunter2",
        "a.example:1:hunter2",
        "ann:hunter2@a.example",
        "http://ann:hunter2",
        "a.example;1;ann;hunter2",
        "socks5://ann:hunter2@a.example:1",
        "a.example:1:ann:hunter2€",
        "http://ann:hunter2@a.example:1,http://bob:hunter2@b.example:2",
    ],
)
def test_a_bad_line_is_named_without_its_password(tmp_path, line):
    (path := tmp_path / "list").write_text(f"# mine\n{A}\n{line}\n", encoding="utf-8")
    for value, place in ((path, "line 3 of"), ([A, line], "entry 2")):
        with pytest.raises(ValueError, match=f"PUSHBACK_PROXIES, {place}") as caught:
            read_proxies(value)
        assert "hunter2" not in "".join(traceback.format_exception(caught.value))


@pytest.mark.parametrize(
    ("value", "message"),
    [
        ([], "names no proxy"),
        ("missing.txt", "no file .*missing.txt"),
        ('["a', "JSON"),
        (7, "string"),
    ],
)
async def test_a_bad_setting_stops_the_crawl_before_it_starts(serve, value, message):
    site = serve()
    with pytest.raises(ValueError, match=message):
        await crawl([site.url()], PUSHBACK_PROXIES=value)
    assert not site.hits
