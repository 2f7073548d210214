"""The call of XQA, the CUDA kernel in ffi/decode, and how it cuts up its work. `paged` is the other kernel."""
