"""The stages that fetch, filter and tokenize data."""
