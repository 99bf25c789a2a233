"""Pictures of masks and of measurements."""
