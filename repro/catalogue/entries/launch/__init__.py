"""Starting the processes, and their rendezvous."""
