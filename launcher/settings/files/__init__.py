"""Parses data files, and divides them into splits by their names."""
