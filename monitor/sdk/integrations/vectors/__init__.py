"""Vector stores: docs/vectors.md."""
