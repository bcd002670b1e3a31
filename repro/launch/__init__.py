"""Fresh ranks for every job: the fork server, supervision, blame and the choice of backend.

``inside`` runs in the server and the ranks, perhaps on another stack, so this file imports nothing.
"""
