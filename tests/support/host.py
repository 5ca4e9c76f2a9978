"""Drive one pace by hand, with no crawl and on a clock of its own."""

import math

from scrapy_pushback.pacing.pace import HostPace
from scrapy_pushback.pacing.records import Attempt, Limits
from scrapy_pushback.protocol.quota_headers import Quota
from scrapy_pushback.protocol.verdict import Answer, Verdict

OK = Answer(Verdict.HEALTHY, "http_200", 200)
HOP = Answer(Verdict.HOP, "http_302", 302)
DEAD_LINK = Answer(Verdict.ERROR, "http_404", 404)
SLOW_DOWN = Answer(Verdict.SLOW_DOWN, "http_429", 429)
BLOCK = Answer(Verdict.BLOCKED, "http_403", 403)
TIMEOUT = Answer(Verdict.NO_ANSWER, "timeout")
PROXY = Answer(Verdict.PROXY_FAULT, "proxy")


def wait(seconds):
    return SLOW_DOWN._replace(retry_after=seconds)


def quota(*fields):
    return OK._replace(quotas=(Quota("test", *fields),))


class Host:
    def __init__(self, **limits):
        self.pace = HostPace(Limits(**{"start_delay": 1, **limits}))
        self.now = 1000.0

    def send(self, luck=0.0, **past):
        self.now = max(self.now, self.pace.due())
        attempt = Attempt(**past)
        self.pace.send(attempt, self.now, luck)
        return attempt

    def answer(self, attempt, answer, latency=0.1):
        self.now = max(self.now, attempt.sent + latency)
        attempt.latency = latency
        self.pace.release(attempt)
        self.pace.floor.answered(attempt.sent, self.now, is_page=answer is OK)
        self.pace.obey(attempt, answer, self.now)
        return self.pace.answered(attempt, answer, self.now)

    def fetch(self, *answers, latency=0.1):
        for answer in answers:
            self.answer(self.send(), answer, latency)
        return self.pace.gap

    def seconds_until_given_up(self, answer):
        began = self.now
        while self.pace.gives_up_at == math.inf:
            self.fetch(answer)
        return self.pace.gives_up_at - began
