"""Packages: the fast decoder, compiled ahead of time with AOTInductor. Read `export.py` first."""
