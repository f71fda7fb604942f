"""From a function's source to a graph, and to a function that can be entered at any await.

The passes, in order: `sites` finds the awaits that may be durable, and refuses what cannot be.
`hoisting` gives each a statement of its own. `liveness` finds the locals to store at each.
`reentry` adds the guards by which the function skips to an await. `program` puts it all together.
"""
