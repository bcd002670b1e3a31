"""Fix for weight-stashing-inplace.

Autograd saves the weights themselves for the backward, and a pipeline stage overwrites them while
micro-batches are in flight. So autograd gets a copy of each saved tensor that the graph did not compute:
weights, frozen ones, buffers, and views of them, however they are reached and later changed. Activations
keep their version check. A checkpointed block is recomputed on copies of what it first read.

Assumes: a custom backward, such as another library's checkpoint, reads only weights that its forward kept, or
read with torch's operators from torch 2.0; a thread older than apply() first reaches a weight through a module.
Before torch 2.0 a checkpoint raises. Before 1.10, which has no hook for saving, a module's call runs on
copies of its own and its children's parameters, and any other use has only torch's version check.

Upstream: https://github.com/hku-systems/vpipe/issues/3
Versions: torch 1.5 and later.
Cost: a copy of a weight, input or mask each time that it is saved, kept until that backward.
Use: call apply() at the top level of the script, so that spawned ranks run it too.
"""

from __future__ import annotations

import contextlib
import functools
import threading
import weakref
from typing import Any, Callable, Iterator

import torch
import torch.utils.checkpoint as checkpointing
from torch import nn
from torch.autograd.function import BackwardCFunction

_RELEASE = tuple(int(part) for part in torch.__version__.split(".")[:2])
_Mode: Any = object
if _RELEASE >= (2, 0):
    from torch.utils._python_dispatch import TorchDispatchMode as _Mode  # type: ignore[no-redef]

_originals: dict[tuple[Any, str], Any] = {}
_thread = threading.local()
_older_threads: weakref.WeakSet[threading.Thread] = weakref.WeakSet()


def _is_weight(tensor: Any) -> bool:
    """Inputs and masks count too: a detached weight cannot be told from them."""
    node = (tensor if tensor._base is None else tensor._base).grad_fn
    # From its second call, TorchScript saves its weights as if it had computed them.
    return node is None or (type(node).__name__ == "CppFunction" and "DifferentiableGraph" in node.name())


def _is_transformed(tensor: Any) -> bool:
    return _RELEASE >= (2, 0) and torch._C._functorch.is_functorch_wrapped_tensor(tensor)


def _is_compiling() -> bool:
    return getattr(getattr(torch, "compiler", None), "is_compiling", bool)()  # from torch 2.3


def _copy(tensor: Any) -> Any:
    tensor = tensor.detach()
    if tensor.layout != torch.strided or getattr(tensor, "is_nested", False) or 0 not in tensor.stride():
        return tensor.clone()
    # An expanded tensor stays expanded, or its copy could be many times larger.
    once = tuple(slice(None) if stride else slice(1) for stride in tensor.stride())
    return tensor[once].clone().expand_as(tensor)


def _pack(tensor: Any) -> tuple[Any, int]:
    if _is_transformed(tensor):
        with torch.enable_grad():  # torch.func has a graph for each level, and detach() would cut the outer ones
            kept = tensor.clone().data
        return kept, kept._version
    kept = _copy(tensor) if _is_weight(tensor) else tensor.detach()
    return kept, kept._version


def _unpack(packed: tuple[Any, int]) -> Any:
    tensor, version = packed
    if tensor._version != version:  # torch leaves this check to whoever sets hooks
        raise RuntimeError(
            "weight-stashing-inplace: one of the variables needed for gradient computation has been modified by an "
            f"inplace operation. It is an activation of shape {list(tensor.shape)}, and only weights are stashed. "
            "Use the operation's out-of-place form."
        )
    return tensor


def _hooks() -> Any:
    return torch.autograd.graph.saved_tensors_hooks(_pack, _unpack)


def _stash_in_this_thread(wanted: bool) -> None:
    if wanted and not getattr(_thread, "stashes", False):
        _hooks().__enter__()
    elif not wanted and getattr(_thread, "stashes", False):
        _hooks().__exit__()
    _thread.stashes = wanted


def _start_thread(original: Callable[..., None], thread: Any) -> None:
    def run_stashing() -> None:
        del thread.run
        _stash_in_this_thread(True)
        try:
            run()
        finally:
            _stash_in_this_thread(False)

    run, thread.run = thread.run, run_stashing
    original(thread)


def _catch_up() -> None:
    """Hooks can be set only from within a thread, so an older one sets them when it first comes by."""
    if threading.current_thread() in _older_threads:
        _older_threads.discard(threading.current_thread())
        _stash_in_this_thread(True)


def _module_attribute(original: Callable[..., Any], module: Any, name: str) -> Any:
    if not _is_compiling():
        _catch_up()
    return original(module, name)


def _refuse_an_unseen_checkpoint(pack_hook: Any) -> None:
    """checkpoint() is patched by a private name. If a release goes round it, the block reruns on newer weights."""
    of_torch = _RELEASE >= (2, 1) and getattr(pack_hook, "__module__", None) == checkpointing.__name__
    if of_torch and "recomput" not in pack_hook.__qualname__:
        modes = torch.utils._python_dispatch._get_current_dispatch_mode_stack()
        if not any(isinstance(mode, _Reads) for mode in modes):
            raise RuntimeError(
                "weight-stashing-inplace: this torch starts a checkpoint in a way that the fix does not know. "
                "Pass use_reentrant=True, or do not checkpoint this stage."
            )


def _build_hooks(original: Callable[..., None], hooks: Any, pack_hook: Any, unpack_hook: Any) -> None:
    """Only the innermost hooks run, so those of others, such as save_on_cpu, are handed the copy."""

    def pack(tensor: Any) -> Any:
        if _is_transformed(tensor):
            raise RuntimeError(
                "weight-stashing-inplace: torch.func cannot save under a checkpoint or other hooks. Keep them apart."
            )
        if getattr(pack_hook, "__module__", None) == checkpointing.__name__:
            return pack_hook(tensor.detach())  # which keeps the data that is swapped in for the recomputation
        return pack_hook(_copy(tensor) if _is_weight(tensor) else tensor)

    _refuse_an_unseen_checkpoint(pack_hook)
    _catch_up()  # so that ours lie under these
    original(hooks, pack_hook if pack_hook is _pack else pack, unpack_hook)


def _keep_hooks(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """torch.func forbids all hooks. Ours can bear it, and _build_hooks refuses for the others."""
    _catch_up()
    return contextlib.nullcontext()


class _Reads(_Mode):
    """Copies each weight that an operator reads, unless an earlier operator made it."""

    supports_higher_order_operators = True

    def __init__(self) -> None:
        super().__init__()
        self.copies: list[tuple[Any, Any]] = []
        self.known: set[int] = set()

    def __torch_dispatch__(self, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        for tensor in _tensors([args, list((kwargs or {}).values())]):
            if id(tensor) not in self.known and _is_weight(tensor):
                self.known.add(id(tensor))
                self.copies.append((tensor, _copy(tensor)))
        result = operator(*args, **(kwargs or {}))
        self.known.update(id(tensor) for tensor in _tensors(result))
        return result


class _Passive(_Mode):
    """torch.compile steps aside under a mode, so a block that was watched must be recomputed under one too."""

    supports_higher_order_operators = True

    def __torch_dispatch__(self, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return operator(*args, **(kwargs or {}))


def _tensors(value: Any) -> Iterator[Any]:
    if torch.is_tensor(value):
        yield value
    elif isinstance(value, (list, tuple)):
        for item in value:
            yield from _tensors(item)


@contextlib.contextmanager
def _swapped_in(copies: list[tuple[Any, Any]]) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        for tensor, copy in copies:
            if type(tensor) in (torch.Tensor, nn.Parameter) and tensor.layout == torch.strided:
                stack.callback(setattr, tensor, "data", tensor.data)
                tensor.data = _copy(copy)  # a block may write to it, and be recomputed again
            elif not _same(tensor, copy):
                raise RuntimeError(
                    f"weight-stashing-inplace: a sparse or subclassed weight ({type(tensor).__name__}) has changed "
                    "since the forward, and cannot be put back. Keep it out of checkpoints and custom functions."
                )
        yield


@contextlib.contextmanager
def _recomputing(copies: list[tuple[Any, Any]]) -> Iterator[None]:
    torch.clear_autocast_cache()
    try:
        with _swapped_in(copies), _Passive():
            yield
    finally:
        torch.clear_autocast_cache()


def _keep_on_context(context: Any, name: str, value: Any) -> None:
    """A custom autograd.Function can keep a weight as an attribute, which autograd never sees."""
    for tensor in _tensors(value):
        if isinstance(tensor if tensor._base is None else tensor._base, nn.Parameter):
            vars(context).setdefault("_stashed", []).append((tensor, _copy(tensor)))
    super(BackwardCFunction, context).__setattr__(name, value)


def _context_made(context: Any) -> None:
    """Function.apply may have been bound to a name already, and is C from torch 2.14. It always makes a context."""
    owner = next(base for base in context._forward_cls.__mro__ if "forward" in vars(base))
    if not owner.__module__.startswith("torch."):  # torch's own functions save what they need
        _thread.context = context if torch.is_grad_enabled() else None
        if (owner, "forward") not in _originals:
            _patch(owner, "forward", _custom_forward)


def _custom_forward(original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """A Function's backward may find a weight through a global, a closure, or a module that it was handed."""
    context = None if _is_compiling() else vars(_thread).pop("context", None)
    runs_again = context is not None and _holds_code(args)  # as other libraries' checkpoints do
    if context is None or (_RELEASE < (2, 0) and not runs_again):  # before 2.0, no mode shows what it reads
        return original(*args, **kwargs)
    block = _StashedBlock(original)
    outputs = block(*args, **kwargs)
    # Code is run again from the state that it found. Any other backward reads what its forward left.
    read = block.reads.copies if runs_again else [(tensor, _copy(tensor)) for tensor, _ in block.reads.copies]
    vars(context).update(_read=read, _runs_again=runs_again)
    return outputs


def _holds_code(value: Any) -> bool:
    return any(map(_holds_code, value)) if isinstance(value, (list, tuple)) else callable(value)


def _custom_backward(original: Callable[..., Any], context: Any, /, *args: Any) -> Any:
    with _swapped_in(vars(context).get("_stashed", [])) if "_read" not in vars(context) else _rerunning(context):
        return original(context, *args)


@contextlib.contextmanager
def _rerunning(context: Any) -> Iterator[None]:
    """The swap lasts through the checkpoint's own backward, where a hook may step the optimizer."""
    known = dict(vars(context).get("_stashed", []) + context._read)
    changed = [(tensor, copy) for tensor, copy in known.items() if not _same(tensor, copy)]
    with _recomputing(changed):
        yield
        written = [tensor for tensor, copy in changed if not _same(tensor, copy)]
        # A block that runs again repeats its forward's writes to buffers, and those are rightly dropped.
        if any(isinstance(tensor, nn.Parameter) or not context._runs_again for tensor in written):
            raise RuntimeError(
                "weight-stashing-inplace: a stashed weight was updated inside the backward of a custom function. "
                "Use torch's own checkpoint(), or step after the backward."
            )


def _same(tensor: Any, copy: Any) -> bool:
    if tensor.layout != torch.strided:  # a graph's adjacency matrix would not fit in memory as a dense one
        tensor, copy = tensor.to_sparse().coalesce(), copy.to_sparse().coalesce()
        return torch.equal(tensor.indices(), copy.indices()) and _same(tensor.values(), copy.values())
    if torch.equal(tensor, copy):
        return True
    return tensor.shape == copy.shape and bool(((tensor == copy) | (tensor.isnan() & copy.isnan())).all())


class _StashedBlock:
    """A checkpointed function that is recomputed on the weights of its first run."""

    def __init__(self, function: Callable[..., Any], reentrant: bool = False) -> None:
        if _RELEASE < (2, 0):
            raise RuntimeError(
                "weight-stashing-inplace: before torch 2.0, a checkpointed block would be recomputed on newer weights. "
                "Upgrade torch, or do not checkpoint this stage."
            )
        self.function, self.reentrant = function, reentrant
        self.reads: Any = None

    @contextlib.contextmanager
    def first_run(self) -> Iterator[None]:
        self.reads = _Reads()
        torch.clear_autocast_cache()  # a weight whose cast is cached is never read
        with self.reads:
            yield

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if self.reads is None:
            with self.first_run():
                return self.function(*args, **kwargs)
        # A reentrant block's backward comes after the weights are swapped back.
        with _recomputing(self.reads.copies), _hooks() if self.reentrant else contextlib.nullcontext():
            return self.function(*args, **kwargs)


def _reentrant_forward(original: Callable[..., Any], context: Any, function: Any, /, *args: Any) -> Any:
    # Without an input that needs a gradient, nothing is recomputed.
    return original(context, _StashedBlock(function, True) if any(context.needs_input_grad) else function, *args)


def _checkpoint_steps(original: Callable[..., Any], function: Any, /, *args: Any, **kwargs: Any) -> Iterator[None]:
    """From torch 2.1, checkpoint() runs the function itself, at this generator's one yield."""
    block = _StashedBlock(function)
    with block.first_run() if torch.is_grad_enabled() else contextlib.nullcontext():
        yield from original(block, *args, **kwargs)


def _checkpoint(original: Callable[..., Any], function: Any, /, *args: Any, **kwargs: Any) -> Any:
    return original(_StashedBlock(function) if torch.is_grad_enabled() else function, *args, **kwargs)


def _call_on_copies(original: Callable[..., Any], module: Any, /, *args: Any, **kwargs: Any) -> Any:
    # jit.trace would record the copies. Lightning's training_step runs inside the call, and may step the
    # optimizer, which would leave them stale.
    if not torch.is_grad_enabled() or torch._C._get_tracing_state() or hasattr(type(module), "training_step"):
        return original(module, *args, **kwargs)
    lent = []
    for owner in module.modules():
        for name, parameter in list(owner._parameters.items()):
            if type(parameter) is nn.Parameter:  # not a copy that an outer call has lent, nor a lazy one
                owner._parameters[name] = copy = parameter.clone()
                lent.append((owner._parameters, name, parameter, parameter._version, copy))
    try:
        return original(module, *args, **kwargs)
    finally:
        for table, name, parameter, version, copy in lent:
            table[name] = parameter
            if parameter._version == version:  # keep what a layer wrote to its weights, as max_norm does
                parameter.data.copy_(copy.data)


def _patch(owner: Any, name: str, patch: Callable[..., Any]) -> None:
    if name in vars(owner):  # each release has only some of these
        _originals[owner, name], original = vars(owner)[name], getattr(owner, name)
        patched = functools.wraps(original)(lambda *args, **kwargs: patch(original, *args, **kwargs))
        setattr(owner, name, staticmethod(patched) if isinstance(vars(owner)[name], staticmethod) else patched)


def apply() -> None:
    if _originals:
        return
    _patch(checkpointing.CheckpointFunction, "forward", _reentrant_forward)
    steps = "_checkpoint_without_reentrant_generator"  # from torch 2.14 it only passes the call on
    _patch(checkpointing, f"{steps}_impl" if hasattr(checkpointing, f"{steps}_impl") else steps, _checkpoint_steps)
    _patch(checkpointing, "_checkpoint_without_reentrant", _checkpoint)
    if _RELEASE < (1, 10):
        return _patch(nn.Module, "__call__", _call_on_copies)
    _patch(torch.autograd.graph.saved_tensors_hooks, "__init__", _build_hooks)
    _patch(torch.autograd.graph, "disable_saved_tensors_hooks", _keep_hooks)
    _patch(threading.Thread, "start", _start_thread)
    _patch(BackwardCFunction, "apply", _custom_backward)
    _patch(BackwardCFunction, "apply_boxed", _custom_backward)
    BackwardCFunction.__init__, BackwardCFunction.__setattr__ = _context_made, _keep_on_context
    _stash_in_this_thread(True)
    _older_threads.update(set(threading.enumerate()) - {threading.current_thread()})
    if _older_threads:
        _patch(nn.Module, "__getattr__", _module_attribute)


def undo() -> None:
    """Call it in the thread that called apply(). Threads that were started since go on stashing."""
    _stash_in_this_thread(False)
    _older_threads.clear()
    if BackwardCFunction.__setattr__ is _keep_on_context:
        del BackwardCFunction.__init__, BackwardCFunction.__setattr__
    while _originals:
        (owner, name), original = _originals.popitem()
        setattr(owner, name, original)
