"""The skeleton of every Pallas kernel: producers fill pipelines by TMA, and consumers multiply what arrives.

- `formats`: how a tile lies in shared memory, and the copies that fill it.
- `streams`: where in global memory an operand's tiles come from.
- `pipeline`: the stages and barriers through which some streams pass.
- `gather`: a stream and a pipeline for rows by index.
- `paged`, `widening`: streams for the pages of a cache, and for 8-bit numbers.
- `schedules`: which work a block does, and in what order.
- `roles`: the launch, and which warps produce and consume.
- `registers`, `staging`: a consumer's arrays, and their way out to global memory.
"""
