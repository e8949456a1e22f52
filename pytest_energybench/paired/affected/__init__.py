"""Finds the tests that a change can reach.

A scout process runs each test on the change's side, unmeasured, and watches what it runs and reads. A test that meets
nothing that differs from the base would have done the same there, and so need not be measured.
"""
