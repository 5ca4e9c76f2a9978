import os
import subprocess
import sys

PROGRAM = """
import datetime, decimal
from types import SimpleNamespace
from scrapy import Request
from scrapy.utils.request import RequestFingerprinter
from scrapy_pushback.features.jobs.serialization import claim_start_key

class Plain:
    def __init__(self, value):
        self.value = value

loop = []
loop.append(loop)
crawler = SimpleNamespace(request_fingerprinter=RequestFingerprinter())
for value in [
    set("abcdefgh"), set("abcdefgi"), Plain({"x", "y", "z"}), Plain(1), len, loop, 1, "1", b"1",
    datetime.date(2020, 1, 1), datetime.date(2020, 1, 2), decimal.Decimal(1), decimal.Decimal(2),
]:
    meta = {"is_start_request": True, "value": value}
    request = Request("http://shop.example", dont_filter=True, meta=meta)
    print(claim_start_key(request, crawler).current.hex())
"""


def test_a_start_request_has_a_key_of_its_own_that_is_the_same_in_every_process():
    first, second = (
        subprocess.check_output(
            [sys.executable, "-c", PROGRAM], env={**os.environ, "PYTHONHASHSEED": seed}
        ).split()
        for seed in "12"
    )
    assert first == second
    assert len(set(first)) == 13
