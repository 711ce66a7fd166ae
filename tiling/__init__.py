"""The tiling engine. It knows no model: a graph goes in, `planning` makes a plan, and `running` runs it."""
