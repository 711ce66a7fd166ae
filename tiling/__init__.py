"""The tiling engine: operations, schedule, planner and executor. It knows no model."""
