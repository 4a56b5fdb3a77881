"""Turns that are run again after an interruption, with whatever they recorded handed back."""
