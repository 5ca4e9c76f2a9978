"""Show what a crawl decided."""
