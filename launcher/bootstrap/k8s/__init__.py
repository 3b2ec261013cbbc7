"""What runs inside the pods. Standard library only, Python 3.9 or newer."""
