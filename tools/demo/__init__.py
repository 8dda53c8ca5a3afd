"""What `tierctl demo` runs."""
