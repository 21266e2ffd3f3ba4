"""Reporting and guarding from inside an agent's process."""
