"""Does a failure say something about the host, or only about one page?

No single response tells. A 503 can be a broken page, a flaky backend, an outage or a
rate limiter. So evidence is kept for each *signature*, the way in which a download
failed: a status, a challenge, the spider's hook, a reset or a time-out.

- A page that fails again, although others were served in between, is at fault itself.
- Any other failure may be chance. Once more of them come than the signature's share of chance
  accounts for (a CUSUM test), an alarm asks for a fit, which looks for a better explanation.
- An ordinary error, such as a 404, or a signature that bad pages were shown to have, suspects
  the host only once a control request, for a page that was healthy, fails as well.
"""

from __future__ import annotations

import math
from dataclasses import dataclass

from scrapy_pushback.pacing.fit import Fit
from scrapy_pushback.pacing.habits import usual_chance
from scrapy_pushback.pacing.records import Attempt
from scrapy_pushback.pacing.tuning import TUNING
from scrapy_pushback.protocol.verdict import Answer, Verdict

# A server can invent any number of statuses, and a pace must stay small.
_MOST_SIGNATURES = 8
# Failures that are put down to pages between two control requests. A ban can begin among them.
_FIRST_CHECK, _LONGEST_UNCHECKED_RUN = 3, 64
# Alarms after which an ordinary error is no longer expected to be a refusal. One that no limiter
# explains counts for several.
_FIRST_CHECKS, _FALSE_ALARM = 12, 4
# A block that passes comes from load, so it is far likelier than most failures to come again.
_BLOCKS_IN_A_ROW = 0.2
_OFTEN = 0.05
_REPEATS_OF_A_BAD_PAGE = 2


def is_repeat(failed_at: float | None, served_at: float) -> bool:
    """Whether a page has failed again although a request sent since its last try was served.

    One that was sent at about the same time may have reached the server first.
    """
    return failed_at is not None and served_at > failed_at + TUNING.jitter


@dataclass(slots=True)
class Evidence:
    """What is known of one signature."""

    signature: str
    chance: float
    """The share of requests that fail like this at any rate, as of the last fit."""
    score: float = 0.0
    """The log-likelihood ratio by which the latest failures are too many for that."""
    alarms: int = 0
    is_lasting: bool = False
    """Pages were shown to fail like this for good."""
    passed: int = 0
    """Such failures that are known to have passed: a retry was served, or a limit reopened."""


@dataclass(slots=True)
class Attribution:
    signatures: tuple[Evidence, ...] = ()
    """The latest first."""
    limiter: str = ""
    """The signature with which the host is known to turn requests away, if there is one."""
    bad_pages: str = ""
    """The signature of the current run of failures, once that was shown to be the pages' fault."""
    bad_run: int = 0
    """Failures that were put down to pages since anything was served."""
    served_at: float = -math.inf
    """When the latest request was sent that got a healthy answer."""
    pages: int = 0
    """Healthy answers."""
    next_check: int = _FIRST_CHECK
    """The length of run at which a control request makes sure of that. It doubles each time."""

    def served(self, attempt: Attempt) -> None:
        self.served_at = max(self.served_at, attempt.sent)
        self.bad_run = 0
        if not attempt.is_control:
            self.pages += 1
            self.bad_pages = ""
        for evidence in self.signatures:
            evidence.score = max(0.0, evidence.score - math.log1p(evidence.chance**0.5))
            if evidence.signature != self.limiter:  # Those were counted when the limit reopened.
                evidence.passed += evidence.signature == attempt.failed_with

    def page_failed(self, attempt: Attempt, answer: Answer) -> None:
        """Take in a failure that was put down to its page."""
        evidence = self.evidence(answer)
        if attempt.repeats >= _REPEATS_OF_A_BAD_PAGE:
            evidence.is_lasting |= not answer.names_the_rate
        elif self.repeats(attempt, answer) == _REPEATS_OF_A_BAD_PAGE:
            # Its first failure may have been taken for a refusal that passed. If those stayed in
            # the count, every bad page would earn all the others more retries.
            evidence.passed -= answer.cause == self.limiter and evidence.passed > 1

    def suspects_at_once(self, attempt: Attempt, answer: Answer) -> bool:
        """Whether one failure is enough to suspect the host, however usual such failures are."""
        is_plain = answer.names_the_rate and answer.retry_after is not None
        if is_plain or attempt.is_control or answer.cause == self.limiter:
            return True
        if attempt.failed_at is not None and not is_repeat(attempt.failed_at, self.served_at):
            return not self.is_an_answer(answer)  # Nothing was served since this page last failed.
        return not (self.pages or self.is_ordinary_error(answer))

    def raises_alarm(self, answer: Answer) -> bool:
        """Take in a failure, and test its share of chance against the square root of that share."""
        evidence = self.evidence(answer)
        evidence.score -= math.log(evidence.chance) / 2
        if evidence.score < TUNING.alarm:
            return False
        evidence.score = TUNING.alarm / 2
        return True

    def count_alarm(self, fit: Fit) -> None:
        """A tight limiter lets several control requests through before it refuses one."""
        self.evidence(fit.answer).alarms += 1 if fit.refusal > 0.5 else _FALSE_ALARM

    def may_pass(self, attempt: Attempt, answer: Answer) -> bool:
        """Whether chance could have failed a good page like this, as often as it has failed."""
        is_as_before = attempt.failed_with in {"", answer.cause}
        # A host that fails at random in one way may do so in another, though none has passed yet.
        is_flaky = any(each.passed for each in self.signatures if each.signature != self.limiter)
        least_share = 1 / (self.pages + 1) if is_flaky or not is_as_before else 0.0
        share = max(self._passing_share(answer), least_share)
        evidence = self.evidence(answer)
        if answer.verdict is Verdict.BLOCKED and evidence.passed and not evidence.is_lasting:
            share = max(share, _BLOCKS_IN_A_ROW)
        failures = self.repeats(attempt, answer) * is_as_before + 1
        return bool(self.pages) and share**failures > TUNING.acceptable_loss

    def _passing_share(self, answer: Answer) -> float:
        """Return the share of requests that fail like this with nothing wrong with the page."""
        passed = self.evidence(answer).passed
        return max(passed / (passed + self.pages + 1), 0.5 if answer.names_the_rate else 0.0)

    def repeats(self, attempt: Attempt, answer: Answer) -> int:
        if self._is_a_refused_test(attempt, answer):
            return attempt.repeats
        if self.fails_differently(attempt, answer):
            return 0  # A bad page keeps to one way of failing, where a flaky server does not.
        is_again = attempt.repeats > 0 or is_repeat(attempt.failed_at, self.served_at)
        # At the end of a crawl no other page is left to be served, but control requests have been.
        is_again |= attempt.failed_at is not None and answer.cause == self.bad_pages
        return attempt.repeats + (is_again and self._is_as_before(attempt, answer))

    def fails_differently(self, attempt: Attempt, answer: Answer) -> bool:
        is_different = attempt.failed_with not in {"", answer.cause, self.limiter}
        return is_different and not self.is_limiters(answer)

    def _is_a_refused_test(self, attempt: Attempt, answer: Answer) -> bool:
        """A request that went sooner than the learned limit allows says nothing of its page."""
        return bool(attempt.tests) and answer.cause == self.limiter

    def _is_as_before(self, attempt: Attempt, answer: Answer) -> bool:
        """A failure that was put down to the host counts after all, once bad pages fail alike."""
        if attempt.failed_with or self.is_limiters(answer):
            return attempt.failed_with == answer.cause
        return self.evidence(answer).is_lasting

    def is_the_page(self, attempt: Attempt, answer: Answer) -> bool:
        """A failure that often passes may well hit one page twice, so it takes one more repeat."""
        if self._is_a_refused_test(attempt, answer):
            return False
        is_as_before = self._is_as_before(attempt, answer)
        is_usual = self._passing_share(answer) > _OFTEN
        return is_as_before and self.repeats(attempt, answer) > is_usual

    def is_limiters(self, answer: Answer) -> bool:
        return answer.cause == self.limiter or answer.names_the_rate

    def is_only_limiters(self, answer: Answer) -> bool:
        """Whether the limiter fails requests like this, and no bad pages are known to."""
        return self.is_limiters(answer) and not self.evidence(answer).is_lasting

    def is_believed(self, attempt: Attempt, answer: Answer) -> bool:
        """Whether a failure looks like the limiter's, and nothing points to its page."""
        return self.is_only_limiters(answer) and not self.repeats(attempt, answer)

    def is_ordinary_error(self, answer: Answer) -> bool:
        return answer.verdict is Verdict.ERROR and answer.cause != self.limiter

    def is_an_answer(self, answer: Answer) -> bool:
        """Whether an error, such as a 404, shows that the host is there and talks to us."""
        return self.is_ordinary_error(answer) and not answer.may_be_outage

    def is_new(self, answer: Answer) -> bool:
        """Whether it is still unknown if such failures last or pass."""
        evidence = self.evidence(answer)
        return not (evidence.is_lasting or evidence.passed)

    def needs_a_control(self, fit: Fit) -> bool:
        """Whether only a control request can show that the host is behind such failures."""
        answer = fit.answer
        is_common = self.is_ordinary_error(answer) or self.evidence(answer).is_lasting
        return is_common and not self.is_limiters(answer)

    def may_prove_a_limit(self, signature: str) -> bool:
        """Whether such errors have only just begun, so that a control request has yet to tell."""
        return any(
            each.signature == signature and each.score > 0 and each.alarms < _FIRST_CHECKS
            for each in self.signatures
        )

    def bad_run_needs_check(self) -> bool:
        """Count a failure that is put down to its page. A ban can begin among such failures."""
        self.bad_run += 1
        if self.bad_run < self.next_check:
            return False
        self.bad_run, self.next_check = 0, min(2 * self.next_check, _LONGEST_UNCHECKED_RUN)
        return True

    def found_limit(self, answer: Answer) -> None:
        self.limiter, self.next_check = answer.cause, _FIRST_CHECK
        self.evidence(answer).passed += 1

    def found_healthy_page_failing(self, answer: Answer) -> None:
        self.bad_pages, self.next_check = "", _FIRST_CHECK
        evidence = self.evidence(answer)
        evidence.is_lasting, evidence.passed = False, evidence.passed + 1

    def found_bad_pages(self, answer: Answer) -> None:
        self.bad_pages = answer.cause
        self.evidence(answer).is_lasting = True

    def evidence(self, answer: Answer) -> Evidence:
        for evidence in self.signatures:
            if evidence.signature == answer.cause:
                return evidence
        new = Evidence(answer.cause, usual_chance(answer))
        self.signatures = (new, *self.signatures[: _MOST_SIGNATURES - 1])
        return new
