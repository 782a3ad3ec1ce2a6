"""`python -m lazyshard`: runs a DDP program with its model sharded."""
