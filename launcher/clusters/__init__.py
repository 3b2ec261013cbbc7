"""Back ends: a Plan in, files and scheduler calls out. A cluster knows no stage."""
