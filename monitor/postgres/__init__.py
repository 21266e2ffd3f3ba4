"""What `rollwatch postgres install` puts in a database: docs/postgres.md."""
