// Bias, skip, norm, modulation and SiLU in one pass over memory. It includes no header, so it needs no CUDA toolkit.
//
// `cuda_programs.py` defines these before it compiles:
//   ELEMENT   the struct below that stands for the dtype
//   CHANNELS  the channels of a cell
//   LANES     the channels that are loaded together, which divides CHANNELS
//   THREADS   the threads that share one cell: a power of two, and at most one warp

struct Float32 {
    float bits;
    __device__ float get() const { return bits; }
    __device__ void set(float value) { bits = value; }
    static __device__ float silu(float value) { return value / (1 + expf(-value)); }
};

// The approximate exponential and division are far more exact than half precision can show.
struct Half {
    unsigned short bits;
    static __device__ float silu(float value) { return __fdividef(value, 1 + __expf(-value)); }
};

struct BFloat16 : Half {
    __device__ float get() const { return __uint_as_float((unsigned)bits << 16); }
    __device__ void set(float value) {
        unsigned wide = __float_as_uint(value);
        unsigned nearest_even = (wide + 0x7fff + (wide >> 16 & 1)) >> 16;
        bits = value == value ? nearest_even : 0x7fc0;  // rounding could turn NaN into a number
    }
};

struct Float16 : Half {
    __device__ float get() const {
        float value;
        asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(bits));
        return value;
    }
    __device__ void set(float value) { asm("cvt.rn.f16.f32 %0, %1;" : "=h"(bits) : "f"(value)); }
};

constexpr int VECTORS = CHANNELS / LANES;  // in a cell
constexpr int VECTORS_PER_THREAD = (VECTORS + THREADS - 1) / THREADS;

struct alignas(LANES * sizeof(ELEMENT)) Vector {
    ELEMENT lanes[LANES];
};

// A tensor [T, H, W, CHANNELS] whose cells along the width are side by side. Its strides are in elements.
struct Block {
    ELEMENT *start;
    long long frame_stride, row_stride;
    __device__ Vector *cell(int t, int y, int x) const {
        return (Vector *)(start + t * frame_stride + y * row_stride + (long long)x * CHANNELS);
    }
};

struct Box {
    int t0, t1, y0, y1, x0, x1;
    __device__ bool holds(int t, int y, int x) const {
        return t >= t0 && t < t1 && y >= y0 && y < y1 && x >= x0 && x < x1;
    }
};

// Within `summed`, a cell is main + skip + bias, which is written to `total`. Elsewhere it is read from `total`. Within
// `normed`, the SiLU of its norm is written to `into`. `main` and `skip` start at the corner of `summed`, and `into` at
// that of `normed`. Any pointer that is null is left out.
struct Arguments {
    Block main, skip, total, into;
    const Vector *bias, *gain, *shift;
    Box summed, normed;
    unsigned cells, height, width;  // of the box that holds both
    float eps;
};

__device__ void add_to(float *values, const Vector *source) {
    Vector loaded = *source;
#pragma unroll
    for (int lane = 0; lane < LANES; lane++) values[lane] += loaded.lanes[lane].get();
}

extern "C" __global__ void add_and_norm(const Arguments a) {
    unsigned cell = blockIdx.x * (blockDim.x / THREADS) + threadIdx.x / THREADS;
    int first_vector = threadIdx.x % THREADS;
    int t = cell / a.width / a.height, y = cell / a.width % a.height, x = cell % a.width;
    bool is_summed = cell < a.cells && a.summed.holds(t, y, x);
    bool is_normed = cell < a.cells && a.normed.holds(t, y, x);

    float values[VECTORS_PER_THREAD][LANES] = {};
#pragma unroll
    for (int held = 0; held < VECTORS_PER_THREAD; held++) {
        int vector = first_vector + held * THREADS;
        if (vector < VECTORS && is_summed) {
            int dt = t - a.summed.t0, dy = y - a.summed.y0, dx = x - a.summed.x0;
            add_to(values[held], a.main.cell(dt, dy, dx) + vector);
            if (a.skip.start) add_to(values[held], a.skip.cell(dt, dy, dx) + vector);
            if (a.bias) add_to(values[held], a.bias + vector);
        } else if (vector < VECTORS && is_normed) {
            add_to(values[held], a.total.cell(t, y, x) + vector);
        }
    }

    // Stores come after all loads, so that the loads are in flight together although `total` may be `main`.
    float squares = 0;
#pragma unroll
    for (int held = 0; held < VECTORS_PER_THREAD; held++) {
        int vector = first_vector + held * THREADS;
        if (vector < VECTORS && is_summed && a.total.start) {
            // The norm reads the rounded sum, which is what the next tile will see in its tail.
            Vector rounded;
#pragma unroll
            for (int lane = 0; lane < LANES; lane++) {
                rounded.lanes[lane].set(values[held][lane]);
                values[held][lane] = rounded.lanes[lane].get();
            }
            a.total.cell(t, y, x)[vector] = rounded;
        }
#pragma unroll
        for (int lane = 0; lane < LANES; lane++) squares += values[held][lane] * values[held][lane];
    }

    // Every thread of a warp must take part in this, so none has returned yet.
#pragma unroll
    for (int distance = THREADS / 2; distance > 0; distance /= 2) squares += __shfl_xor_sync(~0u, squares, distance);
    if (!is_normed) return;

    float scale = 1 / sqrtf(squares / CHANNELS + a.eps);
#pragma unroll
    for (int held = 0; held < VECTORS_PER_THREAD; held++) {
        int vector = first_vector + held * THREADS;
        if (vector >= VECTORS) break;
        float gains[LANES] = {}, shifts[LANES] = {};
        if (a.gain) add_to(gains, a.gain + vector);
        if (a.shift) add_to(shifts, a.shift + vector);
        Vector result;
#pragma unroll
        for (int lane = 0; lane < LANES; lane++) {
            float gain = a.gain ? gains[lane] : 1;
            result.lanes[lane].set(ELEMENT::silu(values[held][lane] * scale * gain + shifts[lane]));
        }
        a.into.cell(t - a.normed.t0, y - a.normed.y0, x - a.normed.x0)[vector] = result;
    }
}
