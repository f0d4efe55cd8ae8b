/* Products with weights as they lie in memory, for processors with AVX2. All sums are in float32.
 *
 * One thread sums each output, in a fixed order, so the number of threads changes no bit.
 */
#include <immintrin.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>

typedef uint16_t bfloat16;

enum { BFLOAT16, INT8, INT4 };

/* Takes `columns` features to `rows`. matrices.py fills it in. See also experts/packed/layouts.py. */
typedef struct {
    int64_t layout, rows, columns, group, tile;
    const uint8_t *values;
    const void *scales;
    const bfloat16 *bias; /* or NULL */
} Matrix;

/* y [count, rows] = x [count, columns] times the matrix's transpose. */
typedef struct {
    const Matrix *matrix;
    int64_t count;
    const float *x;
    float *y;
} Product;

/* Fewer multiplications are done before another thread would have woken up. */
enum { PARALLEL_WORK = 1 << 17 };

void run_products(const Product *products, int64_t count, int threads);

static inline int64_t least(int64_t a, int64_t b) { return a < b ? a : b; }

static inline float widened(bfloat16 value) {
    union {
        uint32_t bits;
        float value;
    } wide = {(uint32_t)value << 16};
    return wide.value;
}

/* To the nearest, and to the even one of two. */
static inline bfloat16 rounded(float value) {
    union {
        float value;
        uint32_t bits;
    } wide = {value};
    return value != value ? 0x7FC0 : (wide.bits + 0x7FFF + (wide.bits >> 16 & 1)) >> 16;
}

static inline __m256 load_bfloat16(const void *eight) {
    const __m256i upper_halves = _mm256_setr_epi8(-1, -1, 0, 1, -1, -1, 2, 3, -1, -1, 4, 5, -1, -1, 6, 7, -1,
                                                  -1, 8, 9, -1, -1, 10, 11, -1, -1, 12, 13, -1, -1, 14, 15);
    return (__m256)_mm256_shuffle_epi8(_mm256_broadcastsi128_si256(_mm_loadu_si128(eight)), upper_halves);
}

/* The sum of each one's lanes. */
static inline __m128 totals(__m256 a, __m256 b, __m256 c, __m256 d) {
    __m256 halves = _mm256_hadd_ps(_mm256_hadd_ps(a, b), _mm256_hadd_ps(c, d));
    return _mm256_castps256_ps128(halves) + _mm256_extractf128_ps(halves, 1);
}
