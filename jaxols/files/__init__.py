"""Tables in files, for the command line: reading them as people save them, and writing results."""
