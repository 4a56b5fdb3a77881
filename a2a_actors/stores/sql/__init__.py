"""The SQLite and PostgreSQL stores: one body of SQL, and a `Connection` for each database."""
