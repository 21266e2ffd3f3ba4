"""The rules. Events and time go in, alerts come out, and nothing here does I/O."""
