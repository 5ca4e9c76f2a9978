"""What a request carries: its state, its overrides, its own delay and its redirects."""
