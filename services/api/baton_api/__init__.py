"""The API service: HTTP dialects, the life of each request, routing and metrics."""
