"""Tells which runtimes are alive, without relying on their event loops or on any wall clock."""
