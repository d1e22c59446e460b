// From GGUF's rows to the interleaved layout of layout.h. No value changes.
#pragma once

#include "layout.h"

namespace llmsrv {

// Packs up to kStripRows consecutive rows into a strip, which must be zero beforehand.
void pack_strip(const Matrix& matrix, int strip, const uint8_t* source, int rows);

}  // namespace llmsrv
