"""Delivers tasks' events to their webhooks."""
