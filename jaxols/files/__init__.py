"""The command's files: reading tables as people save them, writing results, and keeping compiled code."""
