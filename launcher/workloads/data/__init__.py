"""Reads, downloads and stores data. Importing these modules needs no training stack."""
