"""What becomes of a request that was refused: it is delivered, retried or dropped."""
