"""Keep the first pages from being lost to a limiter that answers with an ordinary error.

A 400 or a 404 is not retried, and it takes a run of them and a control request to show that
this host turns requests away like that. So while a host's first such errors come close
together, each waits for a moment to see how that ends. Nothing is sent for its sake.
"""

from __future__ import annotations

from contextlib import suppress

from scrapy import Request
from scrapy.http import Response

from scrapy_pushback.core import clock
from scrapy_pushback.core.queue.parking import Closing, Parking
from scrapy_pushback.core.retries.refusals import flag_refusal
from scrapy_pushback.core.retries.state import LastFailure, RetryState
from scrapy_pushback.core.scopes.registry import Scopes
from scrapy_pushback.core.scopes.route import route_of
from scrapy_pushback.pacing.pace import HostPace
from scrapy_pushback.pacing.records import AtFault
from scrapy_pushback.protocol.verdict import Verdict

# Seconds.
_LONGEST_WAIT = 5.0
_LOOK_EVERY = 0.05
# The spider may need to log in again, and every moment's wait would earn it more of these.
_UNAUTHORIZED = 401


class LateRefusals:
    def __init__(self, scopes: Scopes, parking: Parking) -> None:
        self._scopes = scopes
        self._parking = parking

    async def find(self, request: Request, response: Response) -> LastFailure | None:
        """Return an error's failure as a refusal, if the host turns out to refuse with it."""
        state = RetryState(request)
        failure = state.last_failure
        if not failure or failure["verdict"] != Verdict.ERROR or "fault" not in failure:
            return None
        if failure["status"] != response.status or response.status == _UNAUTHORIZED:
            return None
        pace, signature = self._scopes[route_of(request).scope], failure["cause"]
        deadline = clock.now() + _LONGEST_WAIT
        with suppress(Closing):
            while _is_undecided(pace, signature) and clock.now() < deadline:
                await self._parking.sleep(request, _LOOK_EVERY)
        if not pace.refuses_with(signature) or failure["fault"] == AtFault.PAGE:
            return None
        flag_refusal(response)
        state.last_failure = {**failure, "verdict": Verdict.SLOW_DOWN.value}
        return state.last_failure


def _is_undecided(pace: HostPace, signature: str) -> bool:
    """Nothing more will be learned of a host that is due and gets no request."""
    is_busy = pace.in_flight > 0 or clock.now() < pace.due() + _LOOK_EVERY
    return is_busy and pace.refuses_with(signature) is None
