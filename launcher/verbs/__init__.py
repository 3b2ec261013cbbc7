"""The actions on runs, each written once. The command line and the Python API both call them."""
