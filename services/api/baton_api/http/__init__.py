"""The HTTP plumbing that every dialect shares: routes, bodies, errors and server-sent events."""
