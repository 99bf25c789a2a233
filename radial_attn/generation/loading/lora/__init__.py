"""Finding, reading and loading the LoRAs of any common trainer."""
