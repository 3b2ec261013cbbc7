"""Config types and rules that stages and back ends share. Imports nothing from `launcher`."""
