"""What is derived from the settings models: the key reference, the JSON Schema for editors, and completions."""
