"""Exact detection metrics of labelled data: boxes, matching, counts and AP. No I/O and no clock."""
