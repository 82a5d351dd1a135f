"""The Report value, the checks on it, and its views."""
