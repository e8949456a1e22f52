"""Kernels and Definitions that are given in Python, with no file of ours."""
