"""Alert formats, and their delivery to pagers and SIEMs."""
