"""GPUs, their drivers and their memory."""
