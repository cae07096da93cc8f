"""All that patches tinygrad, subclasses its device, or uses names that it keeps private.

A port to another release of tinygrad should touch this folder alone.

private     its private names, behind functions
forms       a graph apart from its buffers, and templates that are filled with them
capture     a TinyJit capture as plain data
randomness  the buffers behind its random numbers
kernel_data an unscheduled kernel as JSON, and back
literals    uploads a captured function's lists once
graph       replays a capture from batches that the daemon stores
device      the device, its memory and single calls
rules       a quick start for its rewrite rules
shortcuts   ways round work that it repeats at each call
templates   schedules a small graph as an earlier one of the same form was
patches     lists every lasting change that the shim makes to it
tensors     finds where a Tensor's values lie
rollback    undoes what a rehearsal of a step did to its state
tracing     finds all that a function does in one step, for `freeze`
following   keeps a frozen model in step with its Tensors
"""
