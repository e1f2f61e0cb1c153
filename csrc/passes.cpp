// Runs a single pass for Python, by its name.
#include "runner.h"

namespace featstore {

// Returns whether there is such a pass, with so many fields; or a driver error, as its negative.
FS_EXPORT i64 fs_run_pass(const Runner* runner, const char* name, const char* packed, i64 batches, i64 fields) try {
#define FS_TRY(Pass)                                                          \
  if (!strcmp(name, #Pass) && fields * 8 == static_cast<i64>(sizeof(Pass))) { \
    runner->run(reinterpret_cast<const Pass*>(packed), batches, false);       \
    return 1;                                                                 \
  }
  FS_PASSES(FS_TRY)
  FS_TRY(Scan)
  return 0;
} catch (const DriverError& error) {
  return -error.code;
}

}  // namespace featstore
