"""One module per fuzz target."""
