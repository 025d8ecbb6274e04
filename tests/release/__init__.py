"""What users hold from each release must work with today's code. `record.py` adds a release.

These tests use only what is public (commands, HTTP and files) and the SQL of the released schema, so that they hold
however the code is arranged. Never record a release again to make them pass.
"""
