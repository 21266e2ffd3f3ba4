"""What the integrations of agent frameworks and task queues share."""
