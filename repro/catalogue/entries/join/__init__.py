"""torch's ``Join``, for ranks with uneven inputs."""
