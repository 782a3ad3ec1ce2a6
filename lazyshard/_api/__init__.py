"""The public calls that put the other folders together."""
