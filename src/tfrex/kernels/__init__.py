"""The compiled byte loops, in Cython's pure Python mode. There is no interpreted fallback.

Functions marked `nogil` run without the GIL and report failure through their result.
"""
