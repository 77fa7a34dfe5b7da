"""One reader per label format. `DatasetBuilder` holds the rules that the formats share."""
