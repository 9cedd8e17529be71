"""Workbooks, which fastexcel decodes."""
