"""The same routes behind an ASGI server."""
