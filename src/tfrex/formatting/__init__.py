"""Human-readable forms of records and values, for the command line and the viewer."""
