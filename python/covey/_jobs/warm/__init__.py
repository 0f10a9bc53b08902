"""Installed packages that are imported once, ahead of the jobs that need them."""
