"""Finding a checkpoint, single files and LoRAs, checking them against the model, and loading their weights."""
