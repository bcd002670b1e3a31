"""FSDP1, FSDP2 and HSDP."""
