"""`a2a-actors serve`."""
