"""rollwatch: catches rollbacks that only look clean."""
