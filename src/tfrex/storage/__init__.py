"""Sources to files, compression, and atomic output. Nothing here knows what a payload holds."""
