"""The load generator's clients, one for each binding."""
