"""Vector stores: docs/integrations.md."""
