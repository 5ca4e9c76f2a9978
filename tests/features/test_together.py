"""The optional parts in one crawl."""

from tests.support.process import Run
from tests.support.programs import require, running
from tests.support.site import closed_port, gaps, slow_down


def test_proxies_a_fleet_a_job_and_the_log(serve, tmp_path):
    def forward(hit):
        if hit.path.endswith("/robots.txt"):
            return "User-agent: *\nCrawl-delay: 0.1"
        return slow_down(1) if hit.number == 5 else None

    # These answer in the site's place, so that whatever the site gets went direct.
    site, good, banned = serve(), serve(forward), serve(403)
    dead, redis = closed_port("127.0.0.9"), closed_port()
    proxies = [good.url(""), banned.url(""), f"http://127.0.0.9:{dead}"]
    server = [require("redis-server"), "--bind", "127.0.0.1", "--port", str(redis), "--save", ""]
    with running(server, redis):
        run = Run(
            tmp_path,
            site.urls(20),
            ROBOTSTXT_OBEY=True,
            PUSHBACK_PROXIES=",".join(proxies),
            PUSHBACK_REDIS_URL=f"redis://127.0.0.1:{redis}",
            PUSHBACK_LOG="decisions.jsonl",
            JOBDIR="job",
        ).wait()
    hits = sorted(good.hits + banned.hits, key=lambda hit: hit.time)
    assert run.urls == sorted(site.urls(20))
    assert not site.hits
    assert min(gaps(hits)) >= 0.1
    assert max(gaps(hits)) >= 1
    assert '"rotate"' in (tmp_path / "decisions.jsonl").read_text()
    assert "ERROR" not in run.log
