"""Adaptive attention under a tolerance: probe every head, share the error among them, and run what each one needs."""
