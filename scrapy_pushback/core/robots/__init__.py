"""Fetch each host's robots.txt, and obey it."""
