"""From options to a `Job`: every default is filled in, and every check that needs no weights is made."""
