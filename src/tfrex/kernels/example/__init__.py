"""The decoder and the encoder of Example and SequenceExample."""
