"""Reading, fetching and storing data. Importing these modules needs no training stack."""
