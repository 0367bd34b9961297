// What every kernel is given, and the reduction that they share. `launch.rs` packs the same structs.

#define MAX_AXES 8

// Each operand has its own strides. SUMS indexes the results of earlier reductions.
enum Operand { X, GRAD, FIRST, SECOND, OUT, SUMS, OPERANDS };

struct Axis {
    Divider size;
    i64 strides[OPERANDS];
};

// Counts through the elements of some axes, the fastest first.
struct Walk {
    u64 count, rank;
    Axis axes[MAX_AXES];
};

struct Pair {
    double first, second;
};

struct Arguments {
    u64 threads;
    Stored* tensors[SUMS];
    Pair* sums[4];
    Pair* result;
    // A map has one thread for each element of `outer`. A reduction shares `inner` among `lanes` threads for each.
    Walk outer, inner;
    u64 lanes, lanes_fastest;
    Divider fastest;
    // Pooling: the height and width of the source, and those of the target.
    Divider source[2], target[2];
    i64 source_strides[2];
    u64 channels_last;
    double p, eps, inverse_count;
};

struct Position {
    Offset of[OPERANDS];
};

DEVICE Position advance(Position position, const Walk& walk, Index index) {
#pragma unroll 1
    for (unsigned number = 0; number < walk.rank; ++number) {
        const Axis& axis = walk.axes[number];
        Offset coordinate = remainder_of(index, axis.size);
        index = floor_divide(index, axis.size);
        for (int operand = 0; operand < OPERANDS; ++operand)
            position.of[operand] += coordinate * (Offset)axis.strides[operand];
    }
    return position;
}

// One element's view of the arguments.
struct At {
    const Arguments& arguments;
    Position position;

    __device__ double get(Operand operand) const { return widen(arguments.tensors[operand][position.of[operand]]); }
    __device__ double get_or(Operand operand, double absent) const { return arguments.tensors[operand] ? get(operand) : absent; }
    __device__ void put(Operand operand, double value) const { arguments.tensors[operand][position.of[operand]] = narrow(value); }
    __device__ Pair& sums(int which) const { return arguments.sums[which][position.of[SUMS]]; }
};

#ifndef HOST_ENTRY
#define HOST_ENTRY(name)
#endif

#define KERNEL(name, statement)                                 \
    extern "C" __global__ void name(const Arguments arguments) { \
        u64 wide_thread = (u64)blockIdx.x * blockDim.x + threadIdx.x; \
        Index thread = (Index)wide_thread;                      \
        if (wide_thread < arguments.threads) statement;         \
    }                                                           \
    HOST_ENTRY(name)

// Declares a kernel that runs the body that follows once for each element, which it sees as `at`.
#define MAP(name)                                                                   \
    DEVICE void name##_body(const At& at);                                          \
    KERNEL(name, name##_body(At{arguments, advance(Position{}, arguments.outer, thread)})) \
    DEVICE void name##_body(const At& at)

// Declares a kernel that joins what the body that follows returns for each element.
#define REDUCE(name, Join)                                      \
    DEVICE Pair name##_body(const At& at);                      \
    KERNEL(name, (reduce<Join, name##_body>(arguments, thread))) \
    DEVICE Pair name##_body(const At& at)

struct Sum {
    DEVICE Pair identity() { return {0, 0}; }
    DEVICE Pair join(Pair a, Pair b) { return {a.first + b.first, a.second + b.second}; }
};

// The maximum of the first values, or NaN if any is.
struct Largest {
    DEVICE Pair identity() { return {-infinity(), 0}; }
    DEVICE Pair join(Pair a, Pair b) { return a.first < b.first || b.first != b.first ? b : a; }
};

// Each thread joins a short chain of terms, and later launches join the threads' results in a fixed tree.
// There are no atomics, so every run gives the same bits.
template <typename Join, Pair (*term)(const At&)>
DEVICE void reduce(const Arguments& arguments, Index thread) {
    Index slow = floor_divide(thread, arguments.fastest), fast = remainder_of(thread, arguments.fastest);
    Position start = advance(Position{}, arguments.outer, arguments.lanes_fastest ? slow : fast);
    Pair total = Join::identity();
#pragma unroll 1
    for (Index index = arguments.lanes_fastest ? fast : slow; index < arguments.inner.count; index += arguments.lanes)
        total = Join::join(total, term(At{arguments, advance(start, arguments.inner, index)}));
    arguments.result[thread] = total;
}

REDUCE(merge_sums, Sum) { return at.sums(0); }
REDUCE(merge_largest, Largest) { return at.sums(0); }

// The largest |x| for a positive p, and the smallest, negated, for a negative one.
REDUCE(extreme, Largest) { return {copysign(at.get(X), at.arguments.p), 0}; }
