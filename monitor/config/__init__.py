"""How the text of a flag, a variable or a TOML file becomes a setting."""
