"""One superstep: its barrier, its writes, its edges, and the waits and children that it opens."""
