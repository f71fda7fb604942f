"""Running users' code: one attempt at a node, and the life of one claimed run. It does no I/O."""
