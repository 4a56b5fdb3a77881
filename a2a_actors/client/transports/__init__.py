"""One transport for each binding."""
