"""What a request remembers of the first request of its redirects."""

from scrapy import Request

from scrapy_pushback.core.request.redirects import first_of_chain, remember_origin


def test_the_retry_of_a_chain_keeps_its_first_headers_but_not_an_old_proxys_password():
    first = Request("http://a.example/", headers={"Proxy-Authorization": "old", "Token": "mine"})
    remember_origin(first)
    last = Request("http://b.example/", meta={**first.meta, "redirect_urls": [first.url]})
    retry = first_of_chain(last)
    assert (retry.url, dict(retry.headers)) == (first.url, {b"Token": [b"mine"]})
