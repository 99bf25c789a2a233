"""What comes before the attention kernel in adaptive attention, in plain Triton: ordering, summaries and choice."""
