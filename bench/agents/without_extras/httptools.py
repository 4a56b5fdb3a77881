"""Put this folder on PYTHONPATH, and a server runs as it does in an install with no extras."""

raise ModuleNotFoundError("No module named 'httptools'", name="httptools")
