"""The downloader middlewares that users list. They translate between Scrapy and pacing/."""
