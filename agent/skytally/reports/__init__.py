"""Self-contained, printable HTML reports: one file, with no scripts and no network requests."""
