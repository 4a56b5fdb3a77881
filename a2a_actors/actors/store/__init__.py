"""The only code that calls the store."""
