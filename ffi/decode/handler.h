// The XLA FFI handlers. handler.cc lists their operands, results and attributes.
#pragma once

#include "xla/ffi/api/ffi.h"

XLA_FFI_DECLARE_HANDLER_SYMBOL(JaxClusterDecodeAttention);
XLA_FFI_DECLARE_HANDLER_SYMBOL(JaxClusterDecodeStep);
XLA_FFI_DECLARE_HANDLER_SYMBOL(JaxClusterDecodeWrite);
