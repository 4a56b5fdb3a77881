"""Variants of the probe agent."""
