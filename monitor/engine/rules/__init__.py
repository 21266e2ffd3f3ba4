"""A file for each family of rules. docs/rules.md says what each rule means."""
