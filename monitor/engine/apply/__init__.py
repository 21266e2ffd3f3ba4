"""What each event does to its namespace's state."""
