// A thread pool that, unlike OpenMP's, still works in a forked child.
#pragma once

#include "common.h"

namespace featstore {

using Task = void (*)(const void* context, i64 index);

// Runs task(context, 0 .. count - 1) on the caller and up to `threads - 1` helpers, and waits.
void run_tasks(Task task, const void* context, i64 count, i64 threads);

template <class Body>
void parallel_for(i64 count, i64 threads, const Body& body) {
  run_tasks([](const void* context, i64 index) { (*static_cast<const Body*>(context))(index); }, &body,
            count, threads);
}

}  // namespace featstore
