"""A stand-in for Slurm on one machine. As there, tasks are children of a daemon, and get the variables of srun.

slurm.py daemon NAME NODES TASKS_A_NODE, and then: slurm.py srun NAME COMMAND ...
"""

import json
import os
import socket
import subprocess
import sys

role, link, address = sys.argv[1], socket.socket(socket.AF_UNIX), "\0" + sys.argv[2]
if role == "srun":
    link.connect(address)
    link.sendall(json.dumps([sys.argv[3:], dict(os.environ), os.getcwd()]).encode() + b"\n")
    statuses, output = json.loads(link.makefile().readline())
    print(output)
    sys.exit(max(statuses))

nodes, each = map(int, sys.argv[3:])
link.bind(address)
link.listen()
print("ready", flush=True)
caller, _ = link.accept()
command, variables, folder = json.loads(caller.makefile().readline())
tasks = []
for task in range(nodes * each):
    numbers = {"NNODES": nodes, "NTASKS": nodes * each, "NTASKS_PER_NODE": each}
    numbers |= {"PROCID": task, "NODEID": task // each, "LOCALID": task % each}
    own = {**variables, **{f"SLURM_{name}": str(number) for name, number in numbers.items()}}
    tasks.append(subprocess.Popen(command, cwd=folder, env=own, stdout=subprocess.PIPE, text=True))
output = "".join(task.communicate()[0] for task in tasks)
caller.sendall(json.dumps([[task.returncode for task in tasks], output]).encode() + b"\n")
