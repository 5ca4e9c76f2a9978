"""How each request ended: see that it does so in exactly one way, and say which were lost."""
