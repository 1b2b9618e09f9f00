"""The command line: one file for each group of commands. It parses and prints, no more."""
