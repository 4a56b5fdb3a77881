"""JSON-RPC, REST and WebSocket: each turns a request into an operation, and its result into bytes."""
