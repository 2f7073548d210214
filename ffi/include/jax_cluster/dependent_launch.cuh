// Programmatic dependent launch: a kernel launched with cudaLaunchAttributeProgrammaticStreamSerialization
// may start before the one ahead of it in the stream has ended.
#pragma once

namespace jax_cluster {

// Lets the next kernel start, once every block of this one has called it or exited.
__device__ inline void LaunchDependents() { asm volatile("griddepcontrol.launch_dependents;"); }

// Waits until the previous kernel has ended and its writes are visible. Passes at once after a plain launch.
__device__ inline void WaitForPreviousKernel() { asm volatile("griddepcontrol.wait;" ::: "memory"); }

}  // namespace jax_cluster
