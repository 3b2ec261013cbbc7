"""The back ends turn a Plan into files and scheduler calls. A cluster knows no stage."""
