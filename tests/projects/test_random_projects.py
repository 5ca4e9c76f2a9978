"""Random projects crawl random sites, with and without the package.

For other seeds than the usual few, give a range: PROJECT_SEEDS=0-999 pytest tests/projects
"""

import os
from collections import Counter
from pathlib import Path

import pytest

from tests.projects.random_projects import ADDONS, draw_project, run
from tests.projects.random_sites import FAILURES, FORBIDDEN_PAGE, HOST, draw_shop
from tests.support.site import gaps

FIRST_SEED, LAST_SEED = map(int, os.environ.get("PROJECT_SEEDS", "0-14").split("-"))
# The most that the virtual network's travel times can shift one event against another.
TRANSIT = 0.005

pytestmark = pytest.mark.filterwarnings("ignore::scrapy.exceptions.ScrapyDeprecationWarning")


def results_of(spider):
    """Count each ("page", number), ("error", number) and ("file", number) in the items."""
    results = Counter()
    store = Path(spider.settings["FILES_STORE"])
    for item in spider.items:
        kind = next(iter(item))
        results[kind, item[kind]] += 1
        if any(b"product" in (store / file["path"]).read_bytes() for file in item.get("files", ())):
            results["file", item["page"] // 2] = 1
    return results


def missing_items(stock, ours):
    """Yield what only stock Scrapy got. A page is as good as the report of its error."""
    theirs, got = results_of(stock), results_of(ours)
    for kind, number in theirs:
        if (kind, number) in got or (kind == "error" and ("page", number) in got):
            continue
        key = ("file" if kind == "file" else "page", number)
        if is_comparable(kind, key, stock, ours) and not is_excused(kind, key, ours):
            answers = [spider.server.answers.get(key) for spider in (stock, ours)]
            yield f"missing: {kind} {number}, after {answers[1]}; stock had {answers[0]}"
    for key, count in got.items():
        if key[0] == "page" and count > max(1, theirs[key]):
            yield f"repeated: {key}"


def is_comparable(kind, key, stock, ours):
    if not was_asked_for(key, ours):
        return False  # The page that links to it is missing too, and is judged by itself.
    if kind != "error":
        return True
    # Another error may take another path, and only the first redirect to a URL is followed.
    answer = last_answer(key, ours)
    return answer == last_answer(key, stock) and answer != "redirect to a captcha"


def is_excused(kind, key, ours):
    """Each of these exceptions is a line in docs/site.md."""
    answer = last_answer(key, ours)
    if is_forbidden(key, ours):
        return True  # Stock Scrapy sends the requests that waited while it read robots.txt.
    if any("no page was ever served" in stop.reason for stop in ours.decided("stop")):
        return True
    if is_known_block(answer, ours) and status_of(answer, ours) < 400:
        # The callback never sees it, and so can neither report it nor retry it.
        return kind == "error" or not is_ours_to_retry(kind, ours.project)
    if kind == "error":
        return False
    return answer == "limited" and bounds_retries(status_of(answer, ours), kind, ours)


def is_post(kind, project):
    return kind == "page" and project.method in {"POST", "GraphQL"}


def is_ours_to_retry(kind, project):
    is_bounded = kind == "page" and project.meta.keys() & {"dont_retry", "max_retry_times"}
    return (
        project.settings.get("RETRY_ENABLED", True)
        and not is_post(kind, project)
        and not is_bounded
    )


def bounds_retries(status, kind, spider):
    """Whether the project keeps us from retrying a refusal until the limiter lets it pass."""
    project = spider.project
    settings, meta = project.settings, project.meta if kind == "page" else {}
    return (
        not settings.get("RETRY_ENABLED", True)
        or settings.get("RETRY_TIMES") == 0
        or status not in settings.get("RETRY_HTTP_CODES", [status])
        or meta.keys() & {"dont_retry", "max_retry_times"}
        or handles(status, kind, project)
        or (status == 403 and is_post(kind, project) and "RETRY_HTTP_CODES" not in settings)
    )


def handles(status, kind, project):
    """Whether the project has chosen to deal with this status itself."""
    if status == 403 and "IgnoreForbidden" in project.middlewares:
        return True
    allowed = project.settings.get("HTTPERROR_ALLOWED_CODES", [])
    if kind == "file":
        return project.files == "callback" and status in allowed
    listed = project.meta.get("handle_httpstatus_list", allowed)
    return status in listed or "handle_httpstatus_all" in project.meta


def last_answer(key, spider):
    return spider.server.answers.get(key, ["none"])[-1]


def status_of(answer, spider):
    return (spider.server.refusals[-1][1] if answer == "limited" else FAILURES[answer]).status


def was_asked_for(key, spider):
    kind, number = key
    if kind == "page":
        return number in spider.asked
    return number in spider.files_asked


def is_forbidden(key, spider):
    is_plain = spider.asked.get(FORBIDDEN_PAGE, "").endswith(f"/pages/{FORBIDDEN_PAGE}")
    return key == ("page", FORBIDDEN_PAGE) and is_plain and spider.settings["ROBOTSTXT_OBEY"]


def is_known_block(answer, spider):
    return "challenge" in answer or ("captcha" in answer and spider.project.knows_captchas)


def is_lost(key, spider):
    """Say whether a page or file that no item has must count as lost. None allows either."""
    (kind, number), answer = key, last_answer(key, spider)
    if is_forbidden(key, spider):
        return False
    if answer in {"served", "reset", "hang"}:
        return True
    if answer in {"none", "moved"}:
        return None if spider.project.cache_policy or answer == "moved" else True
    if kind == "page" and number in spider.given_up:
        return True
    status = status_of(answer, spider)
    if status in {400, 404} or (status >= 300 and handles(status, kind, spider.project)):
        return None
    if status < 400 and "RebuildResponses" in spider.project.middlewares:
        return None  # What a middleware makes of a 2xx may be the page.
    return status >= 400 or is_known_block(answer, spider) or None


def unmoved(url):
    return url.replace("/moved/", "/pages/")


def false_accounts(spider):
    stats, got = spider.stats, results_of(spider)
    endings = ["delivered", "forbidden", "duplicate", "ignored"]
    ended = sum(stats.get(f"pushback/requests/{name}", 0) for name in endings)
    if stats["pushback/requests/accepted"] != ended + stats.get("pushback/lost", 0):
        yield f"unaccounted: {stats}"
    if stats["finish_reason"] != "finished" or "pushback/watchdog" in stats:
        yield f"stuck: {stats}"

    urls = {("page", number): unmoved(url) for number, url in spider.asked.items()}
    files = (("file", number) for number in range(spider.shop.pages))
    urls |= {key: f"http://{HOST}/files/{key[1]}" for key in files if was_asked_for(key, spider)}
    verdicts = {key: is_lost(key, spider) for key in urls if key not in got}
    least = Counter(urls[key] for key, verdict in verdicts.items() if verdict)
    most = Counter(urls[key] for key, verdict in verdicts.items() if verdict is not False)
    lost = Counter(unmoved(decision.url) for decision in spider.decided("lost"))
    if lost[f"http://{HOST}/captcha"]:  # A spider that retries a redirect loses that request.
        least, most, lost = (Counter(any=each.total()) for each in (least, most, lost))
    for problem, wrong in {"not counted": least - lost, "falsely counted": lost - most}.items():
        for url in wrong:
            answers = [spider.server.answers.get(key) for key in urls if urls[key] == url]
            yield f"{problem} as lost: {url}, after {answers}"
    if lost.total() != stats.get("pushback/lost", 0):
        yield f"miscounted: {lost} against {stats}"


def early_requests(spider):
    settings, hits = spider.settings, spider.server.hits
    slot = settings.getdict("DOWNLOAD_SLOTS").get(HOST, {})
    delay = slot.get("delay", settings.getfloat("DOWNLOAD_DELAY"))
    if (gap := min(gaps(hits), default=delay)) < delay - TRANSIT:
        yield f"too soon: a gap of {gap:.3f} s, under a delay of {delay} s"

    allowed = slot.get("concurrency", settings.getint("CONCURRENT_REQUESTS_PER_DOMAIN"))
    allowed = min(allowed, settings.getint("CONCURRENT_REQUESTS"))
    for hit in hits:
        is_open = [each.time <= hit.time < (each.answered or 0) - TRANSIT for each in hits]
        if sum(is_open) > allowed:
            yield f"too many: {sum(is_open)} open requests, where {allowed} are allowed"

    for refused, reply in spider.server.refusals:
        ends = refused.time + int(reply.headers.get("Retry-After", 0))
        if any(refused.answered + TRANSIT < hit.time < ends for hit in hits):
            yield f"inside a hold: after {refused.path} at {refused.elapsed:.1f} s"

    if settings.getbool("ROBOTSTXT_OBEY") and f"/pages/{FORBIDDEN_PAGE}" in (h.path for h in hits):
        yield "forbidden: robots.txt was not obeyed"


def faults(project, shop, directory):
    stock_runs = run(project, shop, directory / "stock")
    our_runs = run(project, shop, directory / "ours", ADDONS=ADDONS)
    for stock, ours in zip(stock_runs, our_runs, strict=True):
        yield from missing_items(stock, ours)
        yield from false_accounts(ours)
        yield from early_requests(ours)


@pytest.mark.parametrize("seed", range(FIRST_SEED, LAST_SEED + 1))
def test_a_project_gets_all_that_it_got_before(seed, tmp_path):
    project, shop = draw_project(seed), draw_shop(seed)
    assert not list(faults(project, shop, tmp_path)), f"{project}\n{shop}"
