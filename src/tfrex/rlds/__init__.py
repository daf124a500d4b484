"""The steps of RLDS episodes, as a record source and a decoder."""
