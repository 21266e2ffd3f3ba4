"""Kafka, Faust and Redis around the engine."""
