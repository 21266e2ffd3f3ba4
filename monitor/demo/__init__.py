"""A small fleet of agents to try the monitor on."""
