"""What an answer teaches, and to which scope."""
