"""The timeline, the console and HTTP ingest."""
