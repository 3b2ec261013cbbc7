"""This code runs inside the pods. It needs only the standard library of Python 3.9 or newer."""
