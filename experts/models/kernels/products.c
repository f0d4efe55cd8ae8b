#define _GNU_SOURCE
#include <omp.h>
#include <sched.h>

#include "products.h"

/* Its callers give constants, so that its loops unroll and its sums stay in registers. */
#define TEMPLATE static inline __attribute__((always_inline))

enum {
    TASK_ROWS = 64,        /* of a matrix, for one thread: whole tiles */
    TASK_INPUTS = 1 << 16, /* numbers of x that a task reads again and again, from the second cache */
    PANEL_COLUMNS = 256,   /* of int4 that are unpacked at a time, into the first cache: whole groups */
    RUN_TASKS = 16,        /* that a thread takes at once, since memory is read fastest in order */
    UNPACK_FROM = 3,       /* rows of x: for fewer, unpacking int4 costs more than it saves */
};

/* bfloat16 and int8, which lie row by row */

TEMPLATE __m256 load_weights(int layout, const uint8_t *row, int64_t column) {
    if (layout == BFLOAT16) return load_bfloat16(row + 2 * column);
    return _mm256_cvtepi32_ps(_mm256_cvtepi8_epi32(_mm_loadl_epi64((const void *)(row + column))));
}

/* Four of the matrix's rows, from `first` on, with one to three of x. */
TEMPLATE void dot_rows(int layout, int count, const Matrix *matrix, int64_t first, const float *x, float *y) {
    const int64_t columns = matrix->columns, size = layout == BFLOAT16 ? 2 : 1;
    const uint8_t *rows[4];
    for (int at = 0; at < 4; at++)
        rows[at] = matrix->values + least(first + at, matrix->rows - 1) * columns * size;
    const uint8_t *ahead = rows[0] + 4 * columns * size;
    __m256 sums[3][4] = {0};
    for (int64_t column = 0; column < columns; column += 8) {
        __builtin_prefetch(ahead + 4 * column * size); /* which never faults */
        __m256 inputs[3];
        for (int own = 0; own < count; own++) inputs[own] = _mm256_loadu_ps(x + own * columns + column);
        for (int at = 0; at < 4; at++) {
            __m256 weights = load_weights(layout, rows[at], column);
            for (int own = 0; own < count; own++)
                sums[own][at] = _mm256_fmadd_ps(weights, inputs[own], sums[own][at]);
        }
    }
    for (int own = 0; own < count; own++) {
        __m128 found = totals(sums[own][0], sums[own][1], sums[own][2], sums[own][3]);
        for (int64_t row = first; row < least(first + 4, matrix->rows); row++) {
            float scale = layout == INT8 ? widened(((const bfloat16 *)matrix->scales)[row]) : 1;
            y[own * matrix->rows + row] = found[row - first] * scale;
        }
    }
}

TEMPLATE void by_rows(int layout, Product product, int64_t first, int64_t stop) {
    const Matrix *matrix = product.matrix;
    for (int64_t row = first; row < stop; row += 4) {
        for (int64_t own = 0; own < product.count; own += 3) {
            const float *x = product.x + own * matrix->columns;
            float *y = product.y + own * matrix->rows;
            switch (product.count - own) {
            case 1: dot_rows(layout, 1, matrix, row, x, y); break;
            case 2: dot_rows(layout, 2, matrix, row, x, y); break;
            default: dot_rows(layout, 3, matrix, row, x, y);
            }
        }
    }
}

static __attribute__((noinline)) void by_bfloat16(Product product, int64_t first, int64_t stop) {
    by_rows(BFLOAT16, product, first, stop);
}

static __attribute__((noinline)) void by_int8(Product product, int64_t first, int64_t stop) {
    by_rows(INT8, product, first, stop);
}

/* int4, in tiles. A tile lies column by column, and a byte holds a row of its first half and one of its
 * second. The scales and offsets lie group by group. */

TEMPLATE __m256i load_bytes(const uint8_t *eight) {
    return _mm256_cvtepu8_epi32(_mm_loadl_epi64((const void *)eight));
}

/* Of eight rows: a weight is its code times `scale`, plus `zero`. */
typedef struct {
    __m256 scale, zero;
} Affine;

TEMPLATE Affine load_affine(const Matrix *matrix, int64_t group, int64_t row) {
    const uint32_t *first = (const uint32_t *)matrix->scales + group * matrix->rows + row;
    __builtin_prefetch(first + matrix->tile);
    __m256i pairs = _mm256_loadu_si256((const void *)first);
    __m256 scale = (__m256)_mm256_slli_epi32(pairs, 16);
    __m256 offset = (__m256)_mm256_and_si256(pairs, _mm256_set1_epi32(-0x10000));
    return (Affine){scale, _mm256_fmadd_ps(scale, _mm256_set1_ps(-8), offset)};
}

/* One row of x with 16 bytes of each column. A whole byte is its low code plus 16 times its high one. */
static void stream_strip(const Matrix *matrix, int64_t first, int64_t strip, const float *x, float *y) {
    const int64_t half = matrix->tile / 2, width = matrix->group, groups = matrix->columns / width;
    const uint8_t *codes = matrix->values + first * matrix->columns / 2 + strip;
    const __m256i low_bits = _mm256_set1_epi32(15);
    __m256 sums[4] = {0};
    for (int64_t group = 0; group < groups; group++) {
        __m256 low[2][2] = {0}, whole[2][2] = {0}, inputs = {0};
        for (int64_t column = 0; column < width; column += 8) inputs += _mm256_loadu_ps(x + column);
        for (int64_t column = 0; column < width; column += 2, x += 2, codes += 2 * half) {
            __builtin_prefetch(codes + 2048);
            for (int next = 0; next < 2; next++) {
                __m256 input = _mm256_broadcast_ss(x + next);
                for (int at = 0; at < 2; at++) {
                    __m256i bytes = load_bytes(codes + next * half + 8 * at);
                    whole[next][at] = _mm256_fmadd_ps(_mm256_cvtepi32_ps(bytes), input, whole[next][at]);
                    low[next][at] =
                        _mm256_fmadd_ps(_mm256_cvtepi32_ps(bytes & low_bits), input, low[next][at]);
                }
            }
        }
        __m256 input = _mm256_broadcastss_ps(totals(inputs, inputs, inputs, inputs));
        for (int at = 0; at < 4; at++) {
            __m256 found = low[0][at % 2] + low[1][at % 2];
            if (at / 2) found = (whole[0][at % 2] + whole[1][at % 2] - found) * 0.0625f;
            Affine affine = load_affine(matrix, group, first + strip + at / 2 * half + at % 2 * 8);
            sums[at] = _mm256_fmadd_ps(affine.scale, found, _mm256_fmadd_ps(affine.zero, input, sums[at]));
        }
    }
    for (int at = 0; at < 4; at++) _mm256_storeu_ps(y + first + strip + at / 2 * half + at % 2 * 8, sums[at]);
}

typedef struct {
    __m256 weights[PANEL_COLUMNS][2]; /* eight rows of each half of a tile */
    int64_t columns;
} Panel;

static void unpack_panel(Panel *panel, const Matrix *matrix, int64_t first, int64_t strip, int64_t start) {
    const int64_t half = matrix->tile / 2;
    const uint8_t *codes = matrix->values + first * matrix->columns / 2 + start * half + strip;
    panel->columns = least(PANEL_COLUMNS, matrix->columns - start);
    for (int64_t at = 0; at < panel->columns;) {
        Affine low = load_affine(matrix, (start + at) / matrix->group, first + strip);
        Affine high = load_affine(matrix, (start + at) / matrix->group, first + strip + half);
        for (int64_t stop = at + matrix->group; at < stop; at++) {
            __builtin_prefetch(codes + (at + PANEL_COLUMNS) * half);
            __m256i bytes = load_bytes(codes + at * half);
            __m256i halves[2] = {bytes & _mm256_set1_epi32(15), _mm256_srli_epi32(bytes, 4)};
            panel->weights[at][0] = _mm256_fmadd_ps(_mm256_cvtepi32_ps(halves[0]), low.scale, low.zero);
            panel->weights[at][1] = _mm256_fmadd_ps(_mm256_cvtepi32_ps(halves[1]), high.scale, high.zero);
        }
    }
}

/* With one to six rows of x. It adds to y unless it is the first. */
TEMPLATE void add_panel(int count, const Panel *panel, const Matrix *matrix, const float *x, float *y,
                        int adds) {
    const int64_t half = matrix->tile / 2, columns = matrix->columns, rows = matrix->rows;
    __m256 sums[6][2] = {0};
    for (int64_t column = 0; column < panel->columns; column++) {
        for (int own = 0; own < count; own++) {
            __m256 input = _mm256_set1_ps(x[own * columns + column]);
            for (int at = 0; at < 2; at++)
                sums[own][at] = _mm256_fmadd_ps(panel->weights[column][at], input, sums[own][at]);
        }
    }
    for (int own = 0; own < count; own++) {
        for (int at = 0; at < 2; at++) {
            float *eight = y + own * rows + at * half;
            if (adds) sums[own][at] += _mm256_loadu_ps(eight);
            _mm256_storeu_ps(eight, sums[own][at]);
        }
    }
}

/* Apart, or its caller's constants would take the registers that the sums need. */
static __attribute__((noinline)) void by_panel(const Panel *panel, Product part, int adds) {
    const Matrix *matrix = part.matrix;
    for (int64_t own = 0; own < part.count; own += 6) {
        const float *x = part.x + own * matrix->columns;
        float *y = part.y + own * matrix->rows;
        switch (part.count - own) {
        case 1: add_panel(1, panel, matrix, x, y, adds); break;
        case 2: add_panel(2, panel, matrix, x, y, adds); break;
        case 3: add_panel(3, panel, matrix, x, y, adds); break;
        case 4: add_panel(4, panel, matrix, x, y, adds); break;
        case 5: add_panel(5, panel, matrix, x, y, adds); break;
        default: add_panel(6, panel, matrix, x, y, adds);
        }
    }
}

static void by_tile(Product product, int64_t first) {
    const Matrix *matrix = product.matrix;
    if (product.count < UNPACK_FROM) {
        for (int64_t own = 0; own < product.count; own++)
            for (int64_t strip = 0; strip < matrix->tile / 2; strip += 16)
                stream_strip(matrix, first, strip, product.x + own * matrix->columns,
                             product.y + own * matrix->rows);
        return;
    }
    Panel panel;
    for (int64_t start = 0; start < matrix->columns; start += PANEL_COLUMNS) {
        for (int64_t strip = 0; strip < matrix->tile / 2; strip += 8) {
            unpack_panel(&panel, matrix, first, strip, start);
            by_panel(&panel, (Product){matrix, product.count, product.x + start, product.y + first + strip},
                     start > 0);
        }
    }
}

/* Sharing the work */

static void run_task(Product product, int64_t first) {
    const Matrix *matrix = product.matrix;
    const int64_t stop = least(first + TASK_ROWS, matrix->rows);
    if (matrix->layout == BFLOAT16)
        by_bfloat16(product, first, stop);
    else if (matrix->layout == INT8)
        by_int8(product, first, stop);
    else
        for (int64_t row = first; row < stop; row += matrix->tile) by_tile(product, row);
    for (int64_t own = 0; matrix->bias && own < product.count; own++)
        for (int64_t row = first; row < stop; row++)
            product.y[own * matrix->rows + row] += widened(matrix->bias[row]);
}

static int64_t pieces(int64_t whole, int64_t piece) { return (whole + piece - 1) / piece; }

/* Rows of x. Every kernel takes a multiple of six without a rest. */
static int64_t task_count(const Matrix *matrix) { return 6 * pieces(TASK_INPUTS, 6 * matrix->columns); }

static int64_t tasks_of(Product product) {
    return pieces(product.count, task_count(product.matrix)) * pieces(product.matrix->rows, TASK_ROWS);
}

/* A thread that wakes while the last process of a chain is still finishing is put on its waker's core. The
 * two would then spin in turns, at a sixth of the speed, until Linux parts them milliseconds later. */
static void leave_core(int core) {
    cpu_set_t allowed, others;
    if (core < 0 || sched_getcpu() != core || sched_getaffinity(0, sizeof allowed, &allowed)) return;
    others = allowed;
    CPU_CLR(core, &others);
    if (!sched_setaffinity(0, sizeof others, &others)) sched_setaffinity(0, sizeof allowed, &allowed);
}

void run_products(const Product *products, int64_t count, int threads) {
    int64_t work = 0, tasks = 0;
    for (int64_t at = 0; at < count; at++) {
        work += products[at].count * products[at].matrix->rows * products[at].matrix->columns;
        tasks += tasks_of(products[at]);
    }
    const int core = sched_getcpu();
#pragma omp parallel num_threads(threads) if (work > PARALLEL_WORK)
    {
        if (omp_get_thread_num()) leave_core(core);
        const Product *whole = products;
        int64_t before = 0;
#pragma omp for schedule(monotonic : dynamic, least(RUN_TASKS, pieces(tasks, threads))) nowait
        for (int64_t task = 0; task < tasks; task++) {
            while (task - before >= tasks_of(*whole)) before += tasks_of(*whole++);
            const Matrix *matrix = whole->matrix;
            const int64_t strips = pieces(matrix->rows, TASK_ROWS), step = task_count(matrix);
            const int64_t own = (task - before) / strips * step;
            Product part = {matrix, least(step, whole->count - own), whole->x + own * matrix->columns,
                            whole->y + own * matrix->rows};
            run_task(part, (task - before) % strips * TASK_ROWS);
        }
    }
}

/* Each of some matrices of one shape takes its count of x's rows, in turn. Returns 0 if memory ran out. */
int multiply(const Matrix *matrices, const int64_t *counts, int64_t count, const float *x, float *y,
             int threads) {
    Product *products = malloc(count * sizeof(Product));
    if (!products) return 0;
    int64_t used = 0;
    for (int64_t at = 0; at < count; at++) {
        if (counts[at]) products[used++] = (Product){matrices + at, counts[at], x, y};
        x += counts[at] * matrices[at].columns;
        y += counts[at] * matrices[at].rows;
    }
    run_products(products, used, threads);
    free(products);
    return 1;
}
