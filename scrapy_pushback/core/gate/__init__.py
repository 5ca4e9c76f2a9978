"""When a request may go, and the one record of its download."""
