"""The public estimators, and the one place where host arrays enter and leave."""
