"""A streamed model, and the one engine that runs it. Start at `model.py`, then read `engine.py`.

The words of this package:
- unit: the tensors that cross PCIe in one copy, such as a block's weights.
- slot: the device buffer that holds a unit. The unit is bound while the model's parameters point into its slot.
- site: a module at which the model's forward pauses for its unit: an embedding, a block or the head.
- wave: micro-batches that go through the model together, so that one upload of a unit serves them all.
- upload, drain: a copy from the host to the device, and a copy from the device to the host.
- mark: a point in a stream's work that other work can wait for, like a CUDA event.
- lane: a stream, or the CPU optimizer.
"""
