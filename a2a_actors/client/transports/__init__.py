"""One transport for each binding, and the limits and retries that apply to them all."""
