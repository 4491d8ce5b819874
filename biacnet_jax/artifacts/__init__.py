"""Model and run directories: the only package that knows stored formats and their migrations.

docs/formats.md describes the formats, and tests/fixtures/ pins them.
"""
