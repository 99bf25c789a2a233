"""Whether a tolerance holds, and what it costs: on V-JEPA 2, and on synthetic heads that are made to be hard."""
