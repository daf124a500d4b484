"""`write` and `Writer`: from rows and tables to framed records."""
