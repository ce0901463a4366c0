// As much of CUDA as the kernels use, for a host compiler.
//
// Each thread of a block is a coroutine, which runs alone from one barrier to the next. The order
// of the threads changes at every barrier, so a kernel that lacks one gives wrong bytes here too.
#define _XOPEN_SOURCE 700
#include <ucontext.h>

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <cstring>
#include <memory>
#include <numeric>
#include <random>
#include <utility>
#include <vector>

namespace emulator {

enum Order { FORWARD, BACKWARD, SHUFFLED, ORDERS };
constexpr size_t STACK_BYTES = 64 << 10, SHARED_BYTES = 48 << 10, MOST_THREADS = 1024;
constexpr int FINISHED = -1, POISON = 0xA5;

struct Index {
    unsigned x;
};

struct Thread {
    ucontext_t context;
    int barrier;  // the one at which it waits, or FINISHED
};

struct Launch {
    Index thread, block, threads, blocks;
    void (*kernel)(const uint64_t *);
    const uint64_t *arguments;
    std::vector<Thread> states;
    std::vector<unsigned> order;
    size_t turn;
    ucontext_t scheduler;
    alignas(16) unsigned char shared[SHARED_BYTES];
};

static thread_local Launch *launch;

static ucontext_t *take_turn(Launch &now) {
    if (now.turn == now.order.size()) return &now.scheduler;
    now.thread.x = now.order[now.turn++];
    return &now.states[now.thread.x].context;
}

static void wait_at(int barrier) {
    Thread &own = launch->states[launch->thread.x];
    own.barrier = barrier;
    swapcontext(&own.context, take_turn(*launch));
}

// A coroutine serves the same thread of one block after another.
static void thread_main() {
    for (;;) {
        launch->kernel(launch->arguments);
        wait_at(FINISHED);
    }
}

// Returns 0, or the number of a block whose threads did not all reach the same barrier, plus 1.
static unsigned run(void (*kernel)(const uint64_t *), unsigned blocks, unsigned threads,
                    const uint64_t *arguments, unsigned seed) {
    const auto owned = std::make_unique<Launch>();
    static thread_local const std::unique_ptr<char[]> stacks(new char[MOST_THREADS * STACK_BYTES]);
    Launch &now = *(launch = owned.get());
    now.kernel = kernel, now.arguments = arguments;
    now.threads.x = threads, now.blocks.x = blocks;
    now.states.resize(threads), now.order.resize(threads);
    for (unsigned n = 0; n < threads; n++) {
        ucontext_t &context = now.states[n].context;
        getcontext(&context);
        context.uc_stack.ss_sp = stacks.get() + n * STACK_BYTES;
        context.uc_stack.ss_size = STACK_BYTES;
        makecontext(&context, thread_main, 0);
    }
    std::minstd_rand random(seed + 1);
    for (now.block.x = 0; now.block.x < blocks; now.block.x++) {
        std::memset(now.shared, POISON, SHARED_BYTES);
        do {
            const auto order = random() / 7 % ORDERS;
            std::iota(now.order.begin(), now.order.end(), 0);
            if (order == BACKWARD) std::reverse(now.order.begin(), now.order.end());
            if (order == SHUFFLED) std::shuffle(now.order.begin(), now.order.end(), random);
            now.turn = 0;
            swapcontext(&now.scheduler, take_turn(now));
            for (const Thread &thread : now.states)
                if (thread.barrier != now.states[0].barrier) return now.block.x + 1;
        } while (now.states[0].barrier != FINISHED);
    }
    return 0;
}

template <class... Parameters, size_t... N>
static void call(void (*kernel)(Parameters...), const uint64_t *arguments,
                 std::index_sequence<N...>) {
    kernel((Parameters)arguments[N]...);
}

template <class... Parameters>
static void call(void (*kernel)(Parameters...), const uint64_t *arguments) {
    call(kernel, arguments, std::index_sequence_for<Parameters...>());
}

// It ends where the block's shared memory does, so that a sanitizer sees an access past it.
template <class Type>
static Type &shared() {
    static_assert(sizeof(Type) <= SHARED_BYTES, "a block has 48 KiB of shared memory");
    return *(Type *)(launch->shared + SHARED_BYTES - sizeof(Type));
}

}  // namespace emulator

#define EMULATE(name)                                                                        \
    extern "C" unsigned emulate_##name(unsigned blocks, unsigned threads,                    \
                                       const uint64_t *arguments, unsigned seed) {           \
        return emulator::run([](const uint64_t *given) { emulator::call(name, given); }, blocks, \
                             threads, arguments, seed);                                      \
    }

#define __device__
#define __global__
#define __forceinline__ inline
#define KERNEL(threads, blocks_per_sm) extern "C" void
#define BLOCK_SHARED(Type, name) Type &name = emulator::shared<Type>()
#define __syncthreads() emulator::wait_at(__COUNTER__)
#define threadIdx (emulator::launch->thread)
#define blockIdx (emulator::launch->block)
#define blockDim (emulator::launch->threads)
#define gridDim (emulator::launch->blocks)

using std::max;
using std::min;

template <class Number>
static Number atomicAdd(Number *sum, Number more) {
    return std::exchange(*sum, *sum + more);
}

static inline unsigned __byte_perm(unsigned low, unsigned high, unsigned choice) {
    const uint64_t bytes = (uint64_t)high << 32 | low;
    unsigned result = 0;
    for (int i = 0; i < 4; i++) result |= (unsigned)(bytes >> 8 * (choice >> 4 * i & 7) & 255) << 8 * i;
    return result;
}

static inline unsigned __float_as_uint(float value) {
    unsigned bits;
    std::memcpy(&bits, &value, sizeof bits);
    return bits;
}

static inline float __uint_as_float(unsigned bits) {
    float value;
    std::memcpy(&value, &bits, sizeof value);
    return value;
}
