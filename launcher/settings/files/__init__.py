"""The formats of data files, and how their names divide them into splits."""
