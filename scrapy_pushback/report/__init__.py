"""Show why a crawl is slow, and what it gave up: while it runs, at its close and afterwards."""
