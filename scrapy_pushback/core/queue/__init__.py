"""Keep requests in the scheduler until their host is due."""
