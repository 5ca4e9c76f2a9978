"""Where requests wait for their host: in the scheduler, and last of all at the gate."""
