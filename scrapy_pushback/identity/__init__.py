"""Proxies, cookie sessions and browser contexts."""
