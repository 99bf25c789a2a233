"""Adaptive attention: exact on the blocks that matter most for the call at hand, and summarised elsewhere."""
