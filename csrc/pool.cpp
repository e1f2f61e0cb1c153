#include "pool.h"

#include <linux/futex.h>
#include <pthread.h>
#include <sched.h>
#include <signal.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <chrono>
#include <climits>
#include <mutex>
#include <system_error>
#include <thread>

namespace featstore {
namespace {

// A staged gather starts a job every few hundred microseconds, and waking a sleeper takes tens.
constexpr auto kSpin = std::chrono::microseconds(300);

void relax() {
#if defined(__x86_64__)
  __builtin_ia32_pause();
#elif defined(__aarch64__)
  asm volatile("yield");
#endif
}

constexpr i64 kMostThreads = 128;

// Each thread starts on a run of tasks of its own, and then helps with the others'. From call to
// call it so writes the same part of a reused buffer, which is still in its core's cache.
struct Job {
  struct alignas(64) Run {
    std::atomic<i64> next;
    i64 end;
  };

  Job(Task task, const void* context, i64 count, i64 threads) : task(task), context(context), helpers(threads - 1) {
    for (i64 thread = 0; thread < threads; ++thread) {
      runs[thread].next.store(count * thread / threads, std::memory_order_relaxed);
      runs[thread].end = count * (thread + 1) / threads;
    }
  }

  void work(i64 thread) {
    for (i64 turn = 0; turn <= helpers; ++turn) {
      Run& run = runs[(thread + turn) % (helpers + 1)];
      while (run.next.load(std::memory_order_relaxed) < run.end) {
        const i64 index = run.next.fetch_add(1, std::memory_order_relaxed);
        if (index < run.end) task(context, index);
      }
    }
  }

  const Task task;
  const void* const context;
  const i64 helpers;
  Run runs[kMostThreads];
};

class Pool {
 public:
  void run(Job& job) {
    std::lock_guard<std::mutex> one_caller(mutex_);
    grow(job.helpers);
    job_ = &job;
    ++generation_;
    if (sleepers_ > 0) futex(FUTEX_WAKE_PRIVATE, INT_MAX);
    job.work(0);
    // Only helpers that took up the job are waited for: one that wakes late finds none.
    job_ = nullptr;
    for (int spins = 0; inside_ > 0; ++spins) {
      if (spins < 4096) relax(); else sched_yield();
    }
  }

 private:
  void grow(i64 helpers) {
    if (size_ >= helpers) return;
    sigset_t all, before;  // signals belong to Python's threads
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &before);
    try {
      for (; size_ < helpers; ++size_) std::thread(&Pool::serve, this, size_, generation_.load()).detach();
    } catch (const std::system_error&) {
      // At the process's thread limit, the threads that exist share the job.
    }
    pthread_sigmask(SIG_SETMASK, &before, nullptr);
  }

  void serve(i64 index, u32 seen) {
    pthread_setname_np(pthread_self(), "featstore");
    for (bool wanted = true;;) {
      const auto deadline = std::chrono::steady_clock::now() + kSpin;
      while (wanted && generation_ == seen && std::chrono::steady_clock::now() < deadline) relax();
      while (generation_ == seen) {
        ++sleepers_;
        futex(FUTEX_WAIT_PRIVATE, seen);
        --sleepers_;
      }
      seen = generation_;
      ++inside_;
      if (Job* job = job_) {
        wanted = index < job->helpers;
        if (wanted) job->work(index + 1);
      }
      --inside_;
    }
  }

  void futex(int operation, u32 value) { syscall(SYS_futex, &generation_, operation, value, nullptr, nullptr, 0); }

  std::mutex mutex_;
  i64 size_ = 0;
  alignas(64) std::atomic<u32> generation_{0};
  alignas(64) std::atomic<Job*> job_{nullptr};
  std::atomic<int> inside_{0};
  std::atomic<int> sleepers_{0};
};

// Pools are never freed: their threads run until exit. A forked child has none of those threads,
// and may have inherited a held mutex, so it starts with a new pool.
Pool* pool = [] {
  pthread_atfork(nullptr, nullptr, [] { pool = new Pool; });
  return new Pool;
}();

}  // namespace

void run_tasks(Task task, const void* context, i64 count, i64 threads) {
  Job job(task, context, count, std::clamp<i64>(std::min(count, threads), 1, kMostThreads));
  if (job.helpers > 0) pool->run(job); else job.work(0);
}

}  // namespace featstore
