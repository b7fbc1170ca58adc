"""The service as HTTP: its routes, their limits, and the socket beneath them."""
