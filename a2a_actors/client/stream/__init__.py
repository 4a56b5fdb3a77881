"""Follows a task across broken streams and polls, and gives each event once."""
