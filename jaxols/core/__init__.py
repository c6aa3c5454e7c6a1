"""What the other packages speak in: rows, passes over them, small matrices and double-word numbers."""
