/* SGD and scoring on a CPU, for a ReLU network with one hidden layer. native.py loads it.

It is the blocked form of blocked.py. What a compiler of array programs cannot do is here: the first
kernel's update and the next block's product share one trip through the cache, and a step of the
last layer is two loops. setup.py builds this file once for each instruction set. */

#include <math.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>
#include <xmmintrin.h>

/* A product keeps ROWS × VECTORS sums in registers. */
#ifdef __AVX512F__
enum { LANES = 16, VECTORS = 4 };
int is_supported(void) { return __builtin_cpu_supports("avx512f") != 0; }
#else
enum { LANES = 8, VECTORS = 3 };
int is_supported(void) { return __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma"); }
#endif
enum { ROWS = 4, TILE = LANES * VECTORS, LONGEST_BLOCK = 32, GRAM_STRIDE = 2 * TILE };
/* The bits of the SSE control register that take subnormal numbers for zero, as XLA does. */
enum { FLUSH_SUBNORMALS = 0x8040 };

typedef float Vector __attribute__((vector_size(4 * LANES), may_alias));
typedef int32_t Mask __attribute__((vector_size(4 * LANES)));
typedef int64_t Index;
#define INLINE static inline __attribute__((always_inline))
#define AT(pointer) (*(Vector *)(pointer))
#define UNROLLED _Pragma("GCC unroll 16")

/* The caller's network, as row-major arrays. Its loss is the softmax or the sigmoid one. */
typedef struct {
    Index inputs, width, classes, softmax;
    float *kernel, *bias, *last_kernel, *last_bias;
} Network;

/* The same weights, padded with zeros and laid out for the cache, and the rows of a block. */
typedef struct {
    Index depth;   /* The inputs and the bias's 1, rounded up to ROWS. */
    Index columns; /* The hidden units, rounded up to TILE. */
    Index stride;  /* Of `last` and `z`. With a power of two, their rows would evict each other. */
    Index block;
    float *first;  /* (columns / TILE, depth, TILE) */
    float *last;   /* (classes, stride) */
    float *z;      /* (block, stride): pre-activations, each replaced by its update u. */
    float *x, *previous_x; /* (block, depth) */
    float *x_transposed, *gram;
    float *logits;
    unsigned control;
} Work;

static Index rounded_up(Index count, Index unit) { return (count + unit - 1) / unit * unit; }
static Index least(Index a, Index b) { return a < b ? a : b; }

/* c (ROWS, TILE) becomes a (ROWS, depth) · b (depth, TILE), plus c if `adds`. */
INLINE void product(float *c, Index c_row, int adds, const float *a, Index a_row, Index a_column,
                    const float *b, Index b_row, Index depth) {
    Vector sums[ROWS][VECTORS];
    UNROLLED for (int r = 0; r < ROWS; r++)
        UNROLLED for (int v = 0; v < VECTORS; v++)
            sums[r][v] = adds ? AT(c + r * c_row + v * LANES) : (Vector){0};
    for (Index k = 0; k < depth; k++, a += a_column, b += b_row)
        UNROLLED for (int r = 0; r < ROWS; r++)
            UNROLLED for (int v = 0; v < VECTORS; v++)
                sums[r][v] += a[r * a_row] * AT(b + v * LANES);
    UNROLLED for (int r = 0; r < ROWS; r++)
        UNROLLED for (int v = 0; v < VECTORS; v++) AT(c + r * c_row + v * LANES) = sums[r][v];
}

/* Copies the weights into the work's layout, or back. */
static void copy_weights(const Network *net, Work *work, int back) {
    for (Index k = 0; k <= net->inputs; k++)
        for (Index j = 0; j < net->width; j += TILE) {
            float *given = (k < net->inputs ? net->kernel + k * net->width : net->bias) + j;
            float *own = work->first + j * work->depth + k * TILE;
            memcpy(back ? given : own, back ? own : given, 4 * least(TILE, net->width - j));
        }
    for (Index j = 0; j < net->width; j++)
        for (Index c = 0; c < net->classes; c++) {
            float *given = net->last_kernel + j * net->classes + c;
            float *own = work->last + c * work->stride + j;
            *(back ? given : own) = *(back ? own : given);
        }
}

/* Returns 0 if there is no memory. */
static int begin(const Network *net, Work *work) {
    Index depth = work->depth = rounded_up(net->inputs + 1, ROWS);
    Index columns = work->columns = rounded_up(net->width, TILE);
    Index stride = work->stride = columns + LANES;
    /* A step pays for each earlier row of its block, which is worth it only for a large kernel. */
    Index block = work->block = depth <= 16 ? 4 : depth <= 48 ? 8 : depth <= 192 ? 16 : LONGEST_BLOCK;
    float **arrays[] = {&work->first,      &work->last,         &work->z,    &work->x,
                        &work->previous_x, &work->x_transposed, &work->gram, &work->logits};
    Index sizes[] = {depth * columns, net->classes * stride, block * stride,      block * depth,
                     block * depth,   depth * GRAM_STRIDE,   block * GRAM_STRIDE, net->classes};
    Index count = sizeof sizes / sizeof *sizes, total = 0;
    for (Index i = 0; i < count; i++) total += sizes[i] = rounded_up(sizes[i], 16);
    float *memory = aligned_alloc(64, 4 * total);
    if (!memory) return 0;
    memset(memory, 0, 4 * total);
    for (Index i = 0; i < count; memory += sizes[i++]) *arrays[i] = memory;
    copy_weights(net, work, 0);
    _mm_setcsr((work->control = _mm_getcsr()) | FLUSH_SUBNORMALS);
    return 1;
}

static void end(Work *work) {
    _mm_setcsr(work->control);
    free(work->first);
}

/* Takes the next `count` inputs as the block. Rows past them are zero, with no 1. */
static void load_block(const Network *net, Work *work, const float *x, Index count) {
    float *block = work->previous_x;
    work->previous_x = work->x;
    work->x = memset(block, 0, 4 * work->block * work->depth);
    for (Index t = 0; t < count; t++) {
        memcpy(block + t * work->depth, x + t * net->inputs, 4 * net->inputs);
        block[t * work->depth + net->inputs] = 1;
    }
}

/* K += previous_xᵀ·u for the `stepped` rows of the last block, and z = x·K for `count` new ones. */
static void multiply_first(const Network *net, Work *work, Index stepped, Index count) {
    Index depth = work->depth, stride = work->stride;
    for (Index j = 0; j < work->columns; j += TILE) {
        float *first = work->first + j * depth, *z = work->z + j;
        for (Index k = 0; stepped && k < depth; k += ROWS)
            product(first + k * TILE, TILE, 1, work->previous_x + k, 1, depth, z, stride, stepped);
        for (Index t = 0; t < count; t += ROWS)
            product(z + t * stride, stride, 0, work->x + t * depth, depth, 1, first, TILE,
                    net->inputs + 1);
    }
}

static void multiply_gram(Work *work) {
    Index depth = work->depth;
    for (Index t = 0; t < work->block; t++)
        for (Index k = 0; k < depth; k++)
            work->x_transposed[k * GRAM_STRIDE + t] = work->x[t * depth + k];
    for (Index t = 0; t < work->block; t += ROWS)
        for (Index s = 0; s < t + ROWS; s += TILE)
            product(work->gram + t * GRAM_STRIDE + s, GRAM_STRIDE, 0, work->x + t * depth, depth, 1,
                    work->x_transposed + s, GRAM_STRIDE, depth);
}

/* A NaN stays one, so that a run that diverges is seen to. */
INLINE Vector relu(Vector z) { return (Vector)((Mask)z & ~(z <= 0)); }

INLINE float sum_of_lanes(Vector vector) {
    union { Vector whole; __m128 parts[LANES / 4]; } split = {vector};
    __m128 sum = split.parts[0];
    UNROLLED for (int i = 1; i < LANES / 4; i++) sum += split.parts[i];
    return (sum[0] + sum[2]) + (sum[1] + sum[3]);
}

/* The logits of row z, two at a time. It first takes in the updates of the `earlier` rows before it. */
INLINE void last_layer(const Network *net, Work *work, float *z, const float *gram, int earlier) {
    Index stride = work->stride, columns = work->columns;
    float weights[ROWS];
    for (int s = 0; s < earlier; s++) weights[s] = gram[s - earlier];
    for (Index c = 0; c < net->classes; c += 2) {
        Index pair[] = {c, least(c + 1, net->classes - 1)};
        const float *last[] = {work->last + pair[0] * stride, work->last + pair[1] * stride};
        Vector sums[2][VECTORS] = {{{0}}};
        for (Index tile = 0; tile < columns; tile += TILE)
            UNROLLED for (int v = 0; v < VECTORS; v++) {
                Index j = tile + v * LANES;
                Vector unit = AT(z + j);
                if (earlier && !c) {
                    for (int s = 0; s < earlier; s++)
                        unit += weights[s] * AT(z + (s - earlier) * stride + j);
                    AT(z + j) = unit;
                }
                UNROLLED for (int i = 0; i < 2; i++) sums[i][v] += relu(unit) * AT(last[i] + j);
            }
        UNROLLED for (int i = 0; i < 2; i++) {
            UNROLLED for (int v = 1; v < VECTORS; v++) sums[i][0] += sums[i][v];
            work->logits[pair[i]] = sum_of_lanes(sums[i][0]) + net->last_bias[pair[i]];
        }
    }
}

/* The largest logit, leaving one out, or NaN if any other is. */
static float largest(const float *logits, Index classes, Index left_out) {
    float most = -INFINITY;
    for (Index c = 0; c < classes; c++)
        if (c != left_out && (logits[c] > most || isnan(logits[c]))) most = logits[c];
    return most;
}

/* Replaces each logit by its update: -rate times the loss's derivative. */
static void update_logits(const Network *net, float *logits, Index label, float rate) {
    Index classes = net->classes;
    if (net->softmax) {
        float most = largest(logits, classes, -1), sum = 0;
        for (Index c = 0; c < classes; c++) sum += logits[c] = expf(logits[c] - most);
        for (Index c = 0; c < classes; c++) logits[c] = rate * ((c == label) - logits[c] / sum);
        return;
    }
    for (Index c = 0; c < classes; c++) {
        float sign = c == label ? 1 : -1;
        logits[c] = sign * rate / (classes * (1 + expf(sign * logits[c])));
    }
}

static float loss(const Network *net, const float *logits, Index label) {
    float most = largest(logits, net->classes, -1), sum = 0;
    for (Index c = 0; c < net->classes; c++) {
        float wrong = c == label ? -logits[c] : logits[c];
        sum += net->softmax ? expf(logits[c] - most) : fmaxf(wrong, 0) + log1pf(expf(-fabsf(wrong)));
    }
    return net->softmax ? most - logits[label] + logf(sum) : sum / net->classes;
}

/* Moves the last layer by the logits' updates, and replaces the row z by its own update u. */
INLINE void propagate(const Network *net, Work *work, float *z, const float *updates, Index classes) {
    Index stride = work->stride, columns = work->columns;
    float *last = work->last;
    for (Index j = 0; j < columns; j += LANES) {
        Vector unit = AT(z + j), u = {0};
        for (Index c = 0; c < classes; c++) {
            Vector weights = AT(last + c * stride + j);
            u += updates[c] * weights;
            AT(last + c * stride + j) = weights + updates[c] * relu(unit);
        }
        AT(z + j) = (Vector)((Mask)u & (unit > 0));
    }
    for (Index c = 0; c < classes; c++) net->last_bias[c] += updates[c];
}

static void step(const Network *net, Work *work, Index t, Index label, float rate) {
    float *z = work->z + t * work->stride, *gram = work->gram + t * GRAM_STRIDE;
    /* Rows come in panels of ROWS. Earlier panels enter by one product, at a panel's start. */
    for (Index j = 0; t && t % ROWS == 0 && j < work->columns; j += TILE)
        product(z + j, work->stride, 1, gram, GRAM_STRIDE, 1, work->z + j, work->stride, t);
    /* Constant arguments let the compiler keep the loops' scalars in registers. */
    UNROLLED for (int earlier = 0; earlier < ROWS; earlier++)
        if (t % ROWS == earlier) last_layer(net, work, z, gram + t, earlier);
    update_logits(net, work->logits, label, rate);
    if (net->classes == 2) propagate(net, work, z, (float[]){work->logits[0], work->logits[1]}, 2);
    else propagate(net, work, z, work->logits, net->classes);
}

/* One step of SGD for each point, in place. Returns 0 if there is no memory. */
int train(const Network *net, const float *x, const int32_t *y, Index points, float rate) {
    Work work;
    if (!begin(net, &work)) return 0;
    for (Index done = 0, stepped = 0; done < points || stepped; done += stepped) {
        Index count = least(work.block, points - done);
        load_block(net, &work, x + done * net->inputs, count);
        multiply_first(net, &work, stepped, count);
        multiply_gram(&work);
        for (stepped = 0; stepped < count; stepped++) step(net, &work, stepped, y[done + stepped], rate);
    }
    copy_weights(net, &work, 1);
    end(&work);
    return 1;
}

/* Writes each point's margin, and after those each one's loss. Returns 0 if there is no memory. */
int score(const Network *net, const float *x, const int32_t *y, Index points, float *results) {
    Work work;
    if (!begin(net, &work)) return 0;
    for (Index done = 0; done < points; done += work.block) {
        Index count = least(work.block, points - done);
        load_block(net, &work, x + done * net->inputs, count);
        multiply_first(net, &work, 0, count);
        for (Index t = 0, point = done; t < count; t++, point++) {
            last_layer(net, &work, work.z + t * work.stride, NULL, 0);
            results[point] = work.logits[y[point]] - largest(work.logits, net->classes, y[point]);
            results[points + point] = loss(net, work.logits, y[point]);
        }
    }
    end(&work);
    return 1;
}
