"""Signals, to connect to with `crawler.signals.connect`."""

decision_made = object()
"""Sent with `decision` and `spider` for each backoff, hold, retry, drop, stop and so on."""
