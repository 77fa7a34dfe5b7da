"""Upload finished flights, and delete uploaded ones when disk space is low."""
