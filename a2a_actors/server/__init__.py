"""Bindings: they translate bytes to operations and back, and decide nothing."""
