"""Sharded tensors, groups and scopes. Nothing here knows a model."""
