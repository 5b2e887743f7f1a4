"""The command line: one module for each command, which parses its arguments and prints its results."""
