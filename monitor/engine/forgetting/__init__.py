"""What the engine forgets, and when, without inventing damage."""
