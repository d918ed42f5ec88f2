// Keeps a step from asking the system for memory.
#pragma once

namespace fwdgrad::detail {

/// Makes glibc's malloc keep up to 60 MiB that a step frees. It would otherwise hand them back, and
/// the next step would spend up to a fifth of its time on page faults. Only the first call does
/// anything, and a program's own `mallopt` settings win.
void keep_freed_memory();

}  // namespace fwdgrad::detail
