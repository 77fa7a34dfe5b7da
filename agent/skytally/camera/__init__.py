"""Image sources: recordings and live cameras."""
