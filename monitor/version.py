"""The release, for both distributions and for code that runs from a checkout."""

VERSION = "0.3.0"
