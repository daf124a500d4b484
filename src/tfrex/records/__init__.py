"""Framed records in and out of files: scanning, salvage, indexes and shards. Payloads are opaque here."""
