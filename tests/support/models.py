"""The parts of a modelled site.

A rule takes a `Hit` and gives the `Reply` that it refuses with, or None. A latency takes a `Hit`
and gives seconds. `behind` makes a site's `respond` of them:

    serve(behind(Bucket(5, burst=3), Flaky(0.02, 502, RESET), latency=LogNormal(0.3, 1)))

Where a number may change with time, pass a function of the seconds since the site started.
Chance comes from `random`, which a virtual web seeds.
"""

import heapq
import math
import random
from collections import Counter, deque
from dataclasses import replace

from tests.support.site import Reply, as_reply, slow_down

CAPTCHA = Reply(200, "captcha")


def behind(*rules, latency=0.03):
    """The first rule that refuses gives the answer. Otherwise it is a page."""

    def respond(hit):
        return first_refusal(rules, hit) or Reply(delay=_value(latency, hit))

    return respond


def first_refusal(rules, hit):
    for rule in rules:
        if (refusal := rule(hit)) is not None:
            return as_reply(refusal)
    return None


def _value(number, argument):
    return number(argument) if callable(number) else number


class Bucket:
    """A token bucket, such as nginx's limit_req with nodelay."""

    def __init__(self, rate, burst=0, refusal=429):
        self.rate, self.refusal = rate, refusal
        self.size = self.tokens = burst + 1
        self.filled = 0.0

    def __call__(self, hit):
        earned = (hit.elapsed - self.filled) * _value(self.rate, hit.elapsed)
        self.tokens, self.filled = min(self.size, self.tokens + earned), hit.elapsed
        if self.tokens < 1:
            return self.refusal
        self.tokens -= 1
        return None


class FixedWindow:
    """With no `phase`, each window opens at the first request after the last one closed."""

    def __init__(self, size, seconds, phase=None, retry_after=False, refusal=429):
        self.size, self.seconds, self.phase = size, seconds, phase
        self.retry_after, self.refusal = retry_after, refusal
        self.ends = self.used = 0

    def __call__(self, hit):
        if hit.elapsed >= self.ends:
            passed = 0 if self.phase is None else (hit.elapsed + self.phase) % self.seconds
            self.ends, self.used = hit.elapsed - passed + self.seconds, 0
        self.used += 1
        if self.used <= self.size:
            return None
        return slow_down(math.ceil(self.ends - hit.elapsed)) if self.retry_after else self.refusal

    def declare(self, hit, reply, rounding=math.ceil):
        """Return `reply` with headers that say what is left of the window."""
        quota = {
            "X-RateLimit-Remaining": max(0, self.size - self.used),
            "X-RateLimit-Reset": rounding(self.ends - hit.elapsed),
        }
        return replace(reply, headers={**reply.headers, **quota})


class SlidingWindow:
    """A log of requests, as in Django REST framework."""

    def __init__(self, size, seconds, counts_refusals=False, refusal=429):
        self.seconds, self.counts_refusals, self.refusal = seconds, counts_refusals, refusal
        self.log = deque(maxlen=size)

    def __call__(self, hit):
        is_full = len(self.log) == self.log.maxlen and hit.elapsed - self.log[0] < self.seconds
        if self.counts_refusals or not is_full:
            self.log.append(hit.elapsed)
        return self.refusal if is_full else None


class WeightedWindow:
    """Counts the present window, and the part of the last one that is less than a window ago.

    HAProxy's `counts_refusals` too.
    """

    def __init__(self, size, seconds, counts_refusals=False, refusal=429):
        self.size, self.seconds = size, seconds
        self.counts_refusals, self.refusal = counts_refusals, refusal
        self.counts = Counter()

    def __call__(self, hit):
        window, part = divmod(hit.elapsed / self.seconds, 1)
        is_full = self.counts[window] + int(self.counts[window - 1] * (1 - part)) >= self.size
        self.counts[window] += self.counts_refusals or not is_full
        return self.refusal if is_full else None


class ConnectionCap:
    def __init__(self, cap, refusal=503):
        self.cap, self.refusal = cap, refusal

    def __call__(self, hit):
        return self.refusal if hit.open > _value(self.cap, hit.elapsed) else None


class Jittery:
    """Shows a rule each request a little late, by `mean` seconds, as a long or busy path does."""

    def __init__(self, rule, mean):
        self.rule, self.mean, self.latest = rule, mean, 0.0

    def __call__(self, hit):
        self.latest = max(self.latest, hit.elapsed + random.expovariate(1 / self.mean))
        return self.rule(replace(hit, elapsed=self.latest))


class Ban:
    """Bans for `seconds` after `strikes` refusals by `rule` `within` so many seconds.

    A ban that `renews`, like mod_evasive's, starts again with every request.
    """

    def __init__(self, rule, seconds, strikes=1, within=10, renews=False, refusal=403):
        self.rule, self.seconds, self.within = rule, seconds, within
        self.renews, self.refusal = renews, refusal
        self.strikes = deque(maxlen=strikes)
        self.ends = self.count = 0

    def __call__(self, hit):
        if hit.elapsed < self.ends:
            if self.renews:
                self.ends = hit.elapsed + self.seconds
            return self.refusal
        refusal = self.rule(hit)
        if refusal is not None:
            self.strikes.append(hit.elapsed)
            is_out = len(self.strikes) == self.strikes.maxlen
            if is_out and hit.elapsed - self.strikes[0] <= self.within:
                self.ends = hit.elapsed + self.seconds
                self.count += 1
        return refusal


class Reloaded:
    """A rule that another replaces `at` so many seconds, as when an operator lowers a limit."""

    def __init__(self, rule, at, new_rule):
        self.rule, self.at, self.new_rule = rule, at, new_rule

    def __call__(self, hit):
        return (self.rule if hit.elapsed < self.at else self.new_rule)(hit)


class Each:
    """A rule of its own for each value of `key(hit)`, such as a host or an API key.

    `make(value)` builds the rule, or gives None to leave those requests alone.
    """

    def __init__(self, key, make):
        self.key, self.make = key, make
        self.rules = {}

    def __call__(self, hit):
        value = self.key(hit)
        if value not in self.rules:
            self.rules[value] = self.make(value)
        return self.rules[value] and self.rules[value](hit)


class Flaky:
    """A share of the requests gets one of `replies`, whatever the rate or the page."""

    def __init__(self, share, *replies):
        self.share, self.replies = share, replies

    def __call__(self, hit):
        return random.choice(self.replies) if random.random() < self.share else None


class Outage:
    def __init__(self, begins, ends, reply=503):
        self.begins, self.ends, self.reply = begins, ends, reply

    def __call__(self, hit):
        return self.reply if self.begins <= hit.elapsed < self.ends else None


class Uniform:
    """A latency within `spread`, a share, of its mean."""

    def __init__(self, mean, spread=0.1):
        self.mean, self.spread = mean, spread

    def __call__(self, hit):
        return self.mean * random.uniform(1 - self.spread, 1 + self.spread)


class LogNormal:
    """A latency with a long tail."""

    def __init__(self, mean, sigma):
        self.mean, self.sigma = mean, sigma

    def __call__(self, hit):
        return self.mean * random.lognormvariate(-(self.sigma**2) / 2, self.sigma)


class Workers:
    """The latency of a server where requests queue for one of a few workers."""

    def __init__(self, count, work):
        self.free_at, self.work = [0.0] * count, work

    def __call__(self, hit):
        done = max(self.free_at[0], hit.elapsed) + _value(self.work, hit)
        heapq.heapreplace(self.free_at, done)
        return done - hit.elapsed
