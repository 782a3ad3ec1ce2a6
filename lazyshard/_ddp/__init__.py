"""`DistributedDataParallel`. tests/ddp pins the private methods that it replaces."""
