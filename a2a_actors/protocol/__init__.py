"""The A2A protocol as data and pure functions: no I/O, no trio."""
