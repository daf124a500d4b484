"""Library adapters that several suites share."""
