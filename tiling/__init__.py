"""The tiling engine. It knows no model: a graph goes in, `planning` makes a plan, and `running` runs it.

These are its terms.

- layer, value: one operation of the graph, and its result over the whole clip. Layer n makes value n.
- cell: one position of a value, with all its channels.
- box: a range of cells along time, height and width, in the whole clip's coordinates unless it indexes a buffer or
  a block.
- span: how far along one axis a layer reads for each cell that it makes.
- tile: one pass of the loops over time, height and width. As a variable, it is mostly the tile's size in latent
  cells.
- step, placement: a tile's position along one axis; where a value's block and tails then lie in its buffer.
- block: the cells of one value that one tile computes. ("Res block" is the networks' own word for a group of
  layers)
- window: the cells that a layer reads to make a block: tails, its input's block, and padding.
- tail: the end of a window, which the next tile along that axis needs too.
- neighbourhood: the cells that one query of a local attention sees. It shifts inward at a border.
- buffer: the memory in which a window is put together. It is used again by every tile. A value has one if a window
  slides over it or a skip connection reads it, and any other is "unbuffered".
- wiring: which values have buffers, and which of those share a "slot" of memory because they are never needed
  together.
- recomputed, joined: a norm that keeps no tail, and is made again over its whole window; a sum that also writes
  such a norm.
- stage: the layers between two places where a segment may end.
- segment: stages that share a tile size and a loop order.
- slab: whole frames of a value between two segments, or of the output.
- to park: to keep tails or a slab in host memory.
- chained: each time step goes through all segments, so that frames come out as it goes.
- to stream: to hand the output to the caller slab by slab. CUDA's queues are always called "CUDA streams".
- stretch: a range of frames that is decoded afresh, with no tails from the one before, to save host memory.
- kernel: one way to run an operation. A convolution's weights are its "filters".
- scratch, allowance: a kernel's temporary memory; how much of that and of prepared weights the kernels may take.
- chunk, group, form: the part of a block that a kernel computes at once; a range of output channels; filters as
  that kernel multiplies by them.
- figure: in the planner, one number, or one for each candidate tile.
- lockstep: batch items that go through each time step together.
- prepared weights: filters rearranged for a faster kernel.
- launch: one torch call that does work on the device.
"""
