"""What a setting will gain on a model, found with no weights."""
