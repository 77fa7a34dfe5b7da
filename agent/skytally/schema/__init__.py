"""The structs that Skytally stores or transmits. Data only: no I/O and no clock.

Field names, `tag` values and `Literal` values are the serialized format and must not change. Class names are
never serialized.
"""
