"""The column types that flow between decoder, Arrow and writer, and coercion of user values."""
