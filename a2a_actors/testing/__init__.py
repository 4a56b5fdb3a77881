"""Helpers for the tests of programs that use a2a_actors."""
