"""Importing this compiles a small function, so that ranks forked afterwards find the compiler's tables built."""

import importlib
import os
import sys

import torch

# In torch 2.4 to 2.6, importing Inductor starts its pool of workers and a thread, after which no rank can be forked.
os.environ.setdefault("TORCH_WARM_POOL", "0")
importlib.import_module("torch._dynamo.backends.distributed")
if "tqdm" in sys.modules:
    sys.modules["tqdm"].tqdm.monitor_interval = 0  # the compiler's progress bar would start a thread
if not torch.cuda.is_available():  # the compiler would start CUDA to save its random state
    # Even tracing a backward starts the autograd engine, which a fork of a CUDA build of torch cannot use.
    with torch.no_grad():
        torch.compile(lambda layer, x: layer(x).tanh(), backend="aot_eager")(torch.nn.Linear(2, 2), torch.ones(2, 2))
    torch._dynamo.reset()
