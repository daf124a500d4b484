"""Declarations of features: Field, Schema, and their TensorFlow and source-code forms."""
