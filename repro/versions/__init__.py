"""Other releases of torch, Lightning or any package: environments, bisection and history."""
