"""One module a command; each reads as the steps of that command. These are the Python API."""
