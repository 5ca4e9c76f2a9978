"""Rate limiters on a fake clock. `admit(now, open_requests, page)` gives (status, headers)."""

import math
import random
from collections import deque

OK = (200, {})


class NoLimit:
    def admit(self, now, open_requests, page):
        return OK


class Bucket:
    """A token bucket. `rate` may be a function of time."""

    def __init__(self, rate, burst=0, status=429):
        self.rate = rate if callable(rate) else lambda now: rate
        self.size = self.tokens = burst + 1
        self.status = status
        self.filled = 0

    def admit(self, now, open_requests, page):
        self.tokens = min(self.size, self.tokens + (now - self.filled) * self.rate(now))
        self.filled = now
        if self.tokens < 1:
            return self.status, {}
        self.tokens -= 1
        return OK


class FixedWindow:
    """With `phase=None`, each window opens at the first request after the last one."""

    def __init__(self, size, seconds, phase=0.0, retry_after=False, declare=None):
        self.size, self.seconds, self.phase = size, seconds, phase
        self.retry_after, self.declare = retry_after, declare
        self.ends = self.used = 0

    def admit(self, now, open_requests, page):
        if now >= self.ends:
            passed = 0 if self.phase is None else (now + self.phase) % self.seconds
            self.ends, self.used = now - passed + self.seconds, 0
        self.used += 1
        headers = {}
        if self.declare:
            headers["x-ratelimit-remaining"] = [str(max(0, self.size - self.used))]
            headers["x-ratelimit-reset"] = [str(self.declare(self.ends - now))]
        if self.used <= self.size:
            return 200, headers
        if self.retry_after:
            headers["retry-after"] = [str(math.ceil(self.ends - now))]
        return 429, headers


class SlidingWindow:
    def __init__(self, size, seconds, counts_refusals=False):
        self.size, self.seconds, self.counts_refusals = size, seconds, counts_refusals
        self.log = deque()

    def admit(self, now, open_requests, page):
        while self.log and self.log[0] <= now - self.seconds:
            self.log.popleft()
        full = len(self.log) >= self.size
        if not full or self.counts_refusals:
            self.log.append(now)
        return (429, {}) if full else OK


class ConnectionCap:
    def __init__(self, cap):
        self.cap = cap if callable(cap) else lambda now: cap

    def admit(self, now, open_requests, page):
        return OK if open_requests < self.cap(now) else (503, {})


class Banning:
    """Bans for `seconds` after `strikes` refusals within `within` seconds."""

    def __init__(self, limiter, strikes, within, seconds):
        self.limiter, self.within, self.seconds = limiter, within, seconds
        self.refusals = deque(maxlen=strikes)
        self.banned_until = self.bans = 0

    def admit(self, now, open_requests, page):
        if now < self.banned_until:
            return 403, {}
        answer = self.limiter.admit(now, open_requests, page)
        if answer[0] != 200:
            self.refusals.append(now)
            full = len(self.refusals) == self.refusals.maxlen
            if full and now - self.refusals[0] <= self.within:
                self.banned_until = now + self.seconds
                self.bans += 1
        return answer


class BadPages:
    """A share of the pages always gets `status`, whatever the rate."""

    def __init__(self, share, status, limiter=None, seed=0):
        self.share, self.status, self.seed = share, status, seed
        self.limiter = limiter or NoLimit()

    def admit(self, now, open_requests, page):
        answer = self.limiter.admit(now, open_requests, page)
        is_bad = random.Random(f"{self.seed}/{page}").random() < self.share
        return (self.status, {}) if answer[0] == 200 and is_bad else answer


class Flaky:
    """A share of the requests gets `status`, whatever the rate or the page."""

    def __init__(self, share, status, seed=0):
        self.share, self.status, self.random = share, status, random.Random(seed)

    def admit(self, now, open_requests, page):
        return (self.status, {}) if self.random.random() < self.share else OK


class Outage:
    def __init__(self, begins, ends):
        self.begins, self.ends = begins, ends

    def admit(self, now, open_requests, page):
        return (503, {}) if self.begins <= now < self.ends else OK
