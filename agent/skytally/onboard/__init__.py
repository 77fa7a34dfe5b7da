"""The on-board agent: detect objects, log records, estimate metrics and publish them."""
