"""The settings: their schema, the spec file, and how flags and the file combine."""
