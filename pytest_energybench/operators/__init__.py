"""Finds what each torch operator of a measured call costs, by recording and replaying them."""
