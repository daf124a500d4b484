"""CSV and TSV import and export."""
