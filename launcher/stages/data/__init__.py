"""These stages download, filter and tokenize data."""
