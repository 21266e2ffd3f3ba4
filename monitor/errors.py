"""The failure that a user can mend."""


class UserError(Exception):
    """Bad input, bad settings or an unreachable service: shown as one line, never a traceback."""
