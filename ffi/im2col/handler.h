// The XLA FFI handler. handler.cc lists its operand, result and attributes.
#pragma once

#include "xla/ffi/api/ffi.h"

XLA_FFI_DECLARE_HANDLER_SYMBOL(JaxClusterIm2col);
