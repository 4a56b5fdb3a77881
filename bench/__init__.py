"""Benchmarks of a2a_actors beside the official SDKs. Imports nothing: it must load on a bare Python."""
