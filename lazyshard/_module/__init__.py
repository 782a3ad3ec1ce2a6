"""Module trees: what to shard, and what a forward and a backward need of them."""
