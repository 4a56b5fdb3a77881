"""Runs behaviours on asyncio and in threads."""
