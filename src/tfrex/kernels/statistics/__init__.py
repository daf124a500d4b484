"""Streaming statistics in bounded memory."""
