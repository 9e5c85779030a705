/* The direct sampler's noise on a CPU. native.py loads it.

It draws the numbers of noise.py, and returns the sums of direct.py. XLA makes one long chain of
dependent operations of each draw, where these short loops keep the processor's units busy. */

#include <immintrin.h>
#include <math.h>
#include <stdint.h>
#include <stdlib.h>

enum { ROUNDS = 10, CHAINS = 4, PAIRS = 64, COLUMNS = 2 * PAIRS };
typedef int64_t Index;
typedef union { float number; int32_t bits; } Float;
#define INLINE static inline __attribute__((always_inline))

/* A word lies in the low half of a 64-bit lane, where one instruction gives its whole product. */
#ifdef __AVX512F__
#define TIMES(a, b) (Words) _mm512_mul_epu32((__m512i)(a), (__m512i)(b))
enum { LANES = 8 };
#else
#define TIMES(a, b) (Words) _mm256_mul_epu32((__m256i)(a), (__m256i)(b))
enum { LANES = 4 };
#endif
typedef uint64_t Words __attribute__((vector_size(8 * LANES)));
typedef union { Words vectors[PAIRS / LANES]; struct { int32_t left, right; } pairs[PAIRS]; } Strip;

/* Philox2x32-10 of the indices first, first + step, and so on. */
INLINE void random_words(const uint32_t *seed, uint64_t first, uint64_t step, Strip *strip) {
    Words index, zero = {0}, multiplier = zero + 0xD256D193;
    for (int i = 0; i < LANES; i++) index[i] = first + i * step;
    for (Words *out = strip->vectors; out < strip->vectors + PAIRS / LANES; out += CHAINS) {
        Words left[CHAINS], right[CHAINS], key = zero + seed[0];
        for (int c = 0; c < CHAINS; c++, index += LANES * step)
            left[c] = index, right[c] = zero + seed[1];
        for (int round = 0; round < ROUNDS; round++, key += 0x9E3779B9)
            for (int c = 0; c < CHAINS; c++) {
                Words product = TIMES(left[c], multiplier);
                left[c] = (product >> 32) ^ (key ^ right[c]);
                right[c] = product;
            }
        for (int c = 0; c < CHAINS; c++) out[c] = (left[c] & 0xFFFFFFFF) | right[c] << 32;
    }
}

/* With x = 2^e·f and f within a factor √2 of 1, ln f = 2·artanh((f - 1)/(f + 1)). */
INLINE float logarithm(float x) {
    Float f = {x}, least = {M_SQRT1_2};
    int32_t e = (f.bits - least.bits) >> 23;
    f.bits -= e * (1 << 23);
    float s = (f.number - 1) / (f.number + 1), q = s * s;
    float series = 1 + q * (1.f / 3 + q * (1.f / 5 + q * (1.f / 7 + q * (1.f / 9))));
    return e * (float)M_LN2 + 2 * s * series;
}

/* By Taylor's series, for |x| ≤ ½. */
INLINE float sin_pi(float x) {
    float angle = (float)M_PI * x, q = angle * angle;
    float tail = 1.f / 5040 - q * (1.f / 362880 - q * (1.f / 39916800));
    return angle * (1 - q * (1.f / 6 - q * (1.f / 120 - q * tail)));
}

/* COLUMNS normals from the index `first` on, the even ones first. Those past `wanted` are 0. */
static void draw(const uint32_t *seed, uint32_t first, Index wanted, float *restrict row) {
    Strip words;
    float radii[PAIRS];
    random_words(seed, first, 2, &words);
    for (int i = 0; i < PAIRS; i++)
        radii[i] = sqrtf(-2 * logarithm((fabsf(words.pairs[i].left) + 0.5f) * 0x1p-31f));
    for (int i = 0; i < PAIRS; i++) {
        float turns = words.pairs[i].right * 0x1p-32f;
        float sine = sin_pi(turns), cosine = sin_pi(0.5f - fabsf(turns));
        row[i] = radii[i] * (cosine * cosine - sine * sine);
        row[PAIRS + i] = radii[i] * 2 * sine * cosine;
    }
    for (Index column = wanted; column < COLUMNS; column++) row[column % 2 * PAIRS + column / 2] = 0;
}

INLINE float dot(const float *a, const float *b) {
    float sum = 0;
#pragma omp simd reduction(+ : sum)
    for (int i = 0; i < COLUMNS; i++) sum += a[i] * b[i];
    return sum;
}

/* Adds to a row of `sums` for each seed: `stride` products with w, `stride` squares, the fresh
point's product and w's square. Returns 0 if there is no memory. */
int noise_sums(const uint32_t *seeds, Index trials, Index m, Index dim, Index stride, float *sums) {
    float *noise = malloc(4 * ((m + 1) * COLUMNS + m));
    if (!noise) return 0;
    Strip words;
    float *fresh = noise + m * COLUMNS, *y = fresh + COLUMNS;
    for (const uint32_t *seed = seeds; trials--; seed += 2, sums += 2 * stride + 2) {
        for (Index point = 0; point < m; point++) {
            if (point % PAIRS == 0) random_words(seed, point * (dim + 1) + dim, dim + 1, &words);
            y[point] = words.pairs[point % PAIRS].left & 1 ? 1 : -1;
        }
        for (Index first = 0; first < dim; first += COLUMNS) {
            float w[COLUMNS] = {0};
            for (Index point = 0; point <= m; point++)
                draw(seed, point * (dim + 1) + first, dim - first, noise + point * COLUMNS);
            for (Index point = 0; point < m; point++)
                for (int i = 0; i < COLUMNS; i++) w[i] += y[point] * noise[point * COLUMNS + i];
            for (Index point = 0; point < m; point++) {
                const float *x = noise + point * COLUMNS;
                sums[point] += dot(x, w);
                sums[stride + point] += dot(x, x);
            }
            sums[2 * stride] += dot(fresh, w);
            sums[2 * stride + 1] += dot(w, w);
        }
    }
    free(noise);
    return 1;
}
