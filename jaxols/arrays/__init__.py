"""The one way in and out for users' arrays: checking them, and taking host arrays through a device in chunks."""
