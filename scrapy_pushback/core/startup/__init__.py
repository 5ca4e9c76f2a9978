"""What happens once in a crawl: its settings are completed, and it opens and closes."""
