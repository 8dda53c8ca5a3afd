"""The demo that `tierctl demo` runs."""
