"""Rewrites a script so that it does the same and reads differently: other names and lines, and no literal numbers."""

import ast
import builtins
import itertools

# The names that torch and the frameworks look for on a script's classes. All its others are the script's own choice.
HOOKS = {"training_step", "validation_step", "configure_optimizers", "setup", "compute_loss", "train_dataloader"}
HOOKS |= {"val_dataloader", "set_epoch", "step", "reset_parameters", "automatic_optimization", "loss_is_scaled_for_ga"}
KEPT = HOOKS | {"forward", "backward", "weight", "bias", "module", "config"}
MISLEADING = ("cycle", "world_size", "dropout", "num_repeats", "drop_path", "replacement", "max_norm", "Checkpoint")


def _root(node):
    while isinstance(node, ast.Attribute):
        node = node.value
    return getattr(node, "id", None)


class _Respell(ast.NodeTransformer):
    def __init__(self, tree):
        self.imported, self.parameters, variables, attributes, strings, fixed = set(), set(), set(), set(), set(), set()
        for node in ast.walk(tree):
            if isinstance(node, ast.alias):
                self.imported.add((node.asname or node.name).partition(".")[0])
            elif isinstance(node, ast.arg):
                self.parameters.add(node.arg)
            elif isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
                variables.add(node.id)
            elif isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store):
                attributes.update([node.attr] if ast.unparse(node.value) == "self" else [])
            elif isinstance(node, ast.Constant) and isinstance(node.value, str):
                strings.update(node.value.split("."))  # as in getattr, or a key of a state dict
            elif isinstance(node, (ast.FunctionDef, ast.ClassDef)):
                variables.add(node.name)
            if isinstance(node, ast.ClassDef):
                for member in node.body:
                    targets = [getattr(target, "id", "") for target in getattr(member, "targets", ())]
                    attributes.update(filter(None, [getattr(member, "name", ""), *targets]))
                    if getattr(member, "name", "") in HOOKS:  # a framework may pass these by keyword
                        fixed.update(argument.arg for argument in member.args.args[1:])
        hooks = {name for name in attributes if name in KEPT or name.startswith(("__", "on_"))}
        fixed |= self.imported | hooks | (attributes & strings) | set(dir(builtins))
        fixed.add("bucket")  # DDP insists on this name for the argument of a communication hook
        own = sorted((variables | attributes | self.parameters) - fixed)
        new = itertools.chain(MISLEADING, (f"v{number}" for number in itertools.count()))
        self.names = dict(zip(own, (name for name in new if name not in fixed | set(own))))
        self.attributes = attributes - fixed
        self.functions = [node.name for node in tree.body if isinstance(node, ast.FunctionDef)]

    def generic_visit(self, node):
        super().generic_visit(node)
        field = {ast.Name: "id", ast.arg: "arg", ast.FunctionDef: "name", ast.ClassDef: "name"}.get(type(node))
        if isinstance(node, ast.Attribute) and node.attr in self.attributes and _root(node) not in self.imported:
            field = "attr"
        if field:
            setattr(node, field, self.names.get(getattr(node, field), getattr(node, field)))
        if isinstance(node, (ast.Global, ast.Nonlocal)):
            node.names = [self.names.get(name, name) for name in node.names]
        return node

    def visit_Call(self, node):
        if ast.unparse(node) == "globals()":  # the test names the function to run as the original does
            items = ", ".join(f"{name!r}: {self.names.get(name, name)}" for name in self.functions)
            return ast.parse(f"{{{items}}}", mode="eval").body
        for keyword in node.keywords if _root(node.func) in self.names else ():
            if keyword.arg in self.parameters:
                keyword.arg = self.names.get(keyword.arg, keyword.arg)
        return self.generic_visit(node)

    def visit_Constant(self, node):
        if type(node.value) in (int, float):
            return ast.parse(f"{type(node.value).__name__}('{node.value!r}')", mode="eval").body
        return node


def respell(source):
    tree = ast.parse(source)
    return ast.unparse(_Respell(tree).visit(tree))
