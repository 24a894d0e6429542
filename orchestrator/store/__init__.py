"""The files of a sweep. Reading them never writes."""
