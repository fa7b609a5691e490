// Runs a grid one block at a time. A thread is a fiber that runs until it waits for others.
#pragma once
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <ucontext.h>

#include <type_traits>
#include <utility>

struct uint3 { unsigned x, y, z; };
static uint3 threadIdx, blockIdx, blockDim, gridDim;

namespace emulator {

constexpr int MAX_THREADS = 1024, MAX_SHARED = 227 * 1024, GUARD = 1024, STACK = 128 * 1024 + 192;
constexpr unsigned CONVERGED = 0;  // the mask of __activemask, which waits for nobody

#ifdef __x86_64__
// swapcontext makes a system call, which would take most of the time.
struct Context { void* stack; };
extern "C" void emulator_switch(Context* from, Context* to);
asm(".pushsection .text\nemulator_switch:\n"
    "push %rbp; push %rbx; push %r12; push %r13; push %r14; push %r15\n"
    "mov %rsp, (%rdi); mov (%rsi), %rsp\n"
    "pop %r15; pop %r14; pop %r13; pop %r12; pop %rbx; pop %rbp; ret\n.popsection");
static void prepare(Context& context, char* stack, void (*entry)()) {
  void** top = (void**)(stack + STACK);
  top[-2] = (void*)entry;
  context.stack = top - 8;
}
#else
using Context = ucontext_t;
static void emulator_switch(Context* from, Context* to) { swapcontext(from, to); }
static void prepare(Context& context, char* stack, void (*entry)()) {
  getcontext(&context);
  context.uc_stack.ss_sp = stack;
  context.uc_stack.ss_size = STACK;
  makecontext(&context, entry, 0);
}
#endif

enum State { READY, AT_WARP, AT_BARRIER, EXITED };
struct Thread {
  Context context;
  uint3 index;
  int lane;
  State state;
  unsigned mask;
  unsigned long long value;
};

static Thread threads[MAX_THREADS], *current;
static Context scheduler;
alignas(64) static char stacks[MAX_THREADS][STACK];
alignas(128) static unsigned char dynamic_shared[MAX_SHARED + GUARD];
static void (*body)(void**);
static void** arguments;
static char fault[512];

// What the last warp operation or barrier gathered. Its threads read it as soon as they resume.
static unsigned long long lane_values[32];
static unsigned lanes_present;
static int barrier_votes, barrier_threads;

static void wait(State state, unsigned long long value = 0) {
  current->state = state;
  current->value = value;
  emulator_switch(&current->context, &scheduler);
}

[[noreturn]] static void fail(const char* what, const char* file, int line) {
  snprintf(fault, sizeof fault, "%s at %s:%d, block (%u, %u, %u), thread (%u, %u, %u)", what, file,
           line, blockIdx.x, blockIdx.y, blockIdx.z, threadIdx.x, threadIdx.y, threadIdx.z);
  wait(EXITED);
  abort();
}

template <class T> static void gather(unsigned mask, T value) {
  static_assert(sizeof value <= 8);
  unsigned long long bits = 0;
  memcpy(&bits, &value, sizeof value);
  current->mask = mask;
  wait(AT_WARP, bits);
}

template <class T> static void exchange(unsigned mask, T value) {
  if (!(mask >> current->lane & 1)) fail("a lane is not in its own mask", __FILE__, __LINE__);
  gather(mask, value);
}

// An absent lane's value is undefined on a GPU. Here it is all ones: NaN, or -1.
template <class T> static T value_of(int lane) {
  unsigned long long bits = lanes_present >> lane & 1 ? lane_values[lane] : ~0ull;
  T value;
  memcpy(&value, &bits, sizeof value);
  return value;
}

static void resume(Thread& thread) {
  if (*fault) return;
  current = &thread;
  threadIdx = thread.index;
  emulator_switch(&scheduler, &thread.context);
}

// The lanes that can go on together with `first`, or 0 while some have yet to arrive.
static unsigned group_of(const Thread* warp, int lanes, int first) {
  unsigned mask = warp[first].mask, group = 0;
  for (int lane = 0; lane < lanes; ++lane) {
    if (warp[lane].state == AT_WARP && warp[lane].mask == mask) group |= 1u << lane;
    else if (warp[lane].state != EXITED && mask >> lane & 1) return 0;
  }
  return group;
}

static void run_warp(Thread* warp, int lanes) {
  for (int lane = 0; lane < lanes; ++lane)
    if (warp[lane].state == READY) resume(warp[lane]);
  for (int first = 0; first < lanes && !*fault; ++first) {
    if (warp[first].state != AT_WARP || !(lanes_present = group_of(warp, lanes, first))) continue;
    for (int lane = 0; lane < lanes; ++lane) lane_values[lane] = warp[lane].value;
    for (int lane = 0; lane < lanes; ++lane)
      if (lanes_present >> lane & 1) resume(warp[lane]);
    first = -1;
  }
}

static void run_block(int count) {
  for (int i = 0; i < count; ++i) {
    Thread& thread = threads[i];
    thread.index = {i % blockDim.x, i / blockDim.x % blockDim.y, i / blockDim.x / blockDim.y};
    thread.lane = i % 32;
    thread.state = READY;
    prepare(thread.context, stacks[i], [] { body(arguments), wait(EXITED); });
  }
  int warps = (count + 31) / 32;
  do {
    for (int turn = 0; turn < warps; ++turn) {
      // Odd blocks run their warps backwards, so that a missing barrier shows either way.
      int first = 32 * (blockIdx.x % 2 ? warps - 1 - turn : turn);
      run_warp(threads + first, count - first < 32 ? count - first : 32);
    }
    barrier_votes = barrier_threads = 0;
    for (int i = 0; i < count && !*fault; ++i) {
      if (threads[i].state == AT_WARP)
        snprintf(fault, sizeof fault, "deadlock: thread %d waits for the lanes %08x", i,
                 threads[i].mask);
      if (threads[i].state != AT_BARRIER) continue;
      threads[i].state = READY;
      barrier_votes += threads[i].value;
      ++barrier_threads;
    }
  } while (barrier_threads && !*fault);
}

// `shape` is the grid, the block and the dynamic shared bytes. Returns a fault, or null.
static const char* run_grid(const int* shape, void (*kernel)(void**), void** values) {
  gridDim = {unsigned(shape[0]), unsigned(shape[1]), unsigned(shape[2])};
  blockDim = {unsigned(shape[3]), unsigned(shape[4]), unsigned(shape[5])};
  int count = shape[3] * shape[4] * shape[5], shared = shape[6];
  if (count < 1 || count > MAX_THREADS || blockDim.z > 64 || shape[0] < 0 || gridDim.y > 65535 ||
      gridDim.z > 65535 || shared < 0 || shared > MAX_SHARED)
    return "invalid launch shape";
  body = kernel, arguments = values, *fault = 0;
  for (blockIdx.z = 0; blockIdx.z < gridDim.z; ++blockIdx.z)
    for (blockIdx.y = 0; blockIdx.y < gridDim.y; ++blockIdx.y)
      for (blockIdx.x = 0; blockIdx.x < gridDim.x; ++blockIdx.x) {
        memset(dynamic_shared, 0xff, shared + GUARD);
        run_block(count);
        if (*fault) return fault;
        for (int i = shared; i < shared + GUARD; ++i)
          if (dynamic_shared[i] != 0xff) return "a write past the dynamic shared memory";
      }
  return nullptr;
}

template <class T> static T load(const void* address) {
  T value;
  memcpy((void*)&value, address, sizeof value);
  return value;
}
template <class... A, size_t... I>
static void call(void (*kernel)(A...), void** values, std::index_sequence<I...>) {
  kernel(load<A>(values[I])...);
}
template <class... A> static void call(void (*kernel)(A...), void** values) {
  call(kernel, values, std::index_sequence_for<A...>());
}
template <class... A> static int size_of(void (*)(A...), int index) {
  const int sizes[] = {sizeof(A)..., 0};
  return sizes[index];
}

}  // namespace emulator

#define EMULATOR_ENTRY(name)                                                             \
  extern "C" int emulator_size_##name(int i) { return emulator::size_of(name, i); }      \
  extern "C" const char* emulator_run_##name(const int* shape, void** values) {          \
    return emulator::run_grid(shape, [](void** v) { emulator::call(name, v); }, values); \
  }

// -fsanitize=alignment calls this.
struct SourceLocation { const char* file; unsigned line; };
extern "C" void __ubsan_handle_type_mismatch_v1(SourceLocation* where, void*) {
  emulator::fail("misaligned address", where->file, where->line);
}
