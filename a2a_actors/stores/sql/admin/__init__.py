"""What operators ask of a SQL store, across callers and tenants."""
