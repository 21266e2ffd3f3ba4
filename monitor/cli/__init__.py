"""The rollwatch command."""
