"""ZeroMQ links: a ROUTER on each worker, and a DEALER in the API for each session with one."""
