"""How fast one host may be crawled. No Scrapy and no I/O; time is passed in."""
