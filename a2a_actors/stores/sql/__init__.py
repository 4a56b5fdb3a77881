"""The SQLite and PostgreSQL stores: one body of SQL, and a `Link` for each database."""
