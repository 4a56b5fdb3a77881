"""HTTP/1.1 and WebSocket on our own sockets."""
