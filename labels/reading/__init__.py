"""Tables as people save them: read from files, and written back with more columns."""
