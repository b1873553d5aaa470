"""The data sets that have a name, each read from its publisher's own files."""
