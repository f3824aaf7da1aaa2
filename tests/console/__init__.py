"""A package, so that the servers of its fixtures stop after its last test."""
