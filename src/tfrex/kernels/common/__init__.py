"""Shared primitives: memory, spans, varints, the protobuf wire format and UTF-8."""
