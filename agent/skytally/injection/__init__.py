"""Target injection: measures recall over empty ground with chips of the day's own reference subjects.

Injected pixels stay inside this package. Only `Injection` records and an annotated example image leave it.
"""
