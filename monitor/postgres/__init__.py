"""What `rollwatch postgres install` puts in a database: docs/integrations.md."""
