/* One token through a Llama-like layer. Only its key, its value and its output are rounded to bfloat16.
 *
 * Shapes: D features; H heads of size E share G heads of keys and values; a token chooses K experts of I
 * features.
 */
#include <math.h>

#include "products.h"

/* token.py fills it in, and has checked that the shapes fit each other. */
typedef struct {
    const Matrix *query, *key, *value, *output;
    const Matrix *router;           /* NULL in a dense layer */
    const Matrix *gate, *up, *down; /* of each expert. Without `gate`, it is the first half of `up` */
    const bfloat16 *input_norm, *mlp_norm;
    const bfloat16 *query_norm, *key_norm; /* of a head, or NULL */
    int64_t head_size, top_k, among_chosen;
    double epsilon, scale, multiplier;
} Layer;

/* Keys that one thread attends to. It is fixed, so that the number of threads changes no sum. */
enum { CHUNK = 64 };

/* What one head made of one chunk, besides its weighted values. */
typedef struct {
    float peak, total;
} Softmax;

static void normalize(const float *x, const bfloat16 *weight, int64_t size, float epsilon, float *y) {
    __m256 squares = {0};
    for (int64_t at = 0; at < size; at += 8)
        squares = _mm256_fmadd_ps(_mm256_loadu_ps(x + at), _mm256_loadu_ps(x + at), squares);
    float factor = 1 / sqrtf(totals(squares, squares, squares, squares)[0] / size + epsilon);
    for (int64_t at = 0; at < size; at++) y[at] = x[at] * factor * widened(weight[at]);
}

/* exp of each, to a few parts in ten million: 2 to a whole power, times a Taylor series of the rest. NaN
 * stays. */
static inline __m256 exponential(__m256 x) {
    __m256 underflows = _mm256_cmp_ps(x, _mm256_set1_ps(-87), _CMP_LT_OQ);
    x = _mm256_min_ps(_mm256_set1_ps(88), x);
    __m256 power = _mm256_round_ps(x * (float)M_LOG2E, _MM_FROUND_TO_NEAREST_INT | _MM_FROUND_NO_EXC);
    __m256 rest = _mm256_fnmadd_ps(power, _mm256_set1_ps(M_LN2), x), series = _mm256_set1_ps(1);
    for (int term = 6; term; term--)
        series = _mm256_fmadd_ps(series, rest * (1.0f / term), _mm256_set1_ps(1));
    __m256i exponent = _mm256_add_epi32(_mm256_cvtps_epi32(power), _mm256_set1_epi32(127));
    return _mm256_andnot_ps(underflows, series * (__m256)_mm256_slli_epi32(exponent, 23));
}

/* In place. `tables` has the cosines, then the sines. */
static void rotate(const Layer *layer, float *heads, int64_t count, const bfloat16 *norm,
                   const float *tables) {
    const int64_t size = layer->head_size, half = size / 2;
    for (float *head = heads; head < heads + count * size; head += size) {
        if (norm) normalize(head, norm, size, layer->epsilon, head);
        for (int64_t at = 0; at < half; at++) {
            float first = head[at], second = head[half + at];
            head[at] = first * tables[at] - second * tables[size + at];
            head[half + at] = second * tables[half + at] + first * tables[size + half + at];
        }
    }
}

/* One head, over `length` keys and values that lie `stride` apart. */
static Softmax attend_chunk(const Layer *layer, const float *query, const bfloat16 *keys,
                            const bfloat16 *values, int64_t length, float *mixed) {
    const int64_t size = layer->head_size, stride = layer->key->rows;
    float scores[CHUNK + 8], peak = -INFINITY;
    for (int64_t token = 0; token < length; token += 4) {
        __m256 sums[4] = {0};
        for (int64_t at = 0; at < size; at += 8)
            for (int next = 0; next < 4; next++) {
                __m256 key = load_bfloat16(keys + least(token + next, length - 1) * stride + at);
                sums[next] = _mm256_fmadd_ps(key, _mm256_loadu_ps(query + at), sums[next]);
            }
        _mm_storeu_ps(scores + token, totals(sums[0], sums[1], sums[2], sums[3]) * (float)layer->scale);
    }
    for (int64_t token = 0; token < length; token++) peak = scores[token] > peak ? scores[token] : peak;
    _mm256_storeu_ps(scores + length, _mm256_set1_ps(-INFINITY));
    __m256 total = {0};
    for (int64_t token = 0; token < length; token += 8) {
        __m256 weights = exponential(_mm256_loadu_ps(scores + token) - peak);
        _mm256_storeu_ps(scores + token, weights);
        total += weights;
    }
    for (int64_t first = 0; first < size; first += 64) {
        __m256 sums[8] = {0};
        for (int64_t token = 0; token < length; token++)
            for (int at = 0; at < 8; at++) {
                __m256 value = load_bfloat16(values + token * stride + least(first + 8 * at, size - 8));
                sums[at] = _mm256_fmadd_ps(value, _mm256_set1_ps(scores[token]), sums[at]);
            }
        for (int at = 0; at < 8; at++) _mm256_storeu_ps(mixed + least(first + 8 * at, size - 8), sums[at]);
    }
    return (Softmax){peak, totals(total, total, total, total)[0]};
}

/* Turns the queries [H, E] into what they find. Returns 0 if memory ran out. */
static int attend(const Layer *layer, float *queries, const bfloat16 *keys, const bfloat16 *values,
                  int64_t length, int threads) {
    const int64_t size = layer->head_size, stride = layer->key->rows, heads = layer->query->rows / size;
    const int64_t sharing = layer->query->rows / stride, chunks = (length + CHUNK - 1) / CHUNK;
    Softmax *found = malloc(chunks * heads * (sizeof(Softmax) + size * sizeof(float)));
    if (!found) return 0;
    float *mixed = (float *)(found + chunks * heads);
    /* Neighbouring heads share their keys, and so should share a thread's cache. */
#pragma omp parallel for num_threads(threads) if (2 * length * heads * size > PARALLEL_WORK)
    for (int64_t task = 0; task < chunks * heads; task++) {
        const int64_t head = task % heads, first = task / heads * CHUNK,
                      offset = first * stride + head / sharing * size;
        found[task] = attend_chunk(layer, queries + head * size, keys + offset, values + offset,
                                   least(CHUNK, length - first), mixed + task * size);
    }
    for (int64_t head = 0; head < heads; head++) {
        float *own = memset(queries + head * size, 0, size * sizeof(float)), peak = -INFINITY, total = 0;
        for (int64_t task = head; task < chunks * heads; task += heads) peak = fmaxf(peak, found[task].peak);
        for (int64_t task = head; task < chunks * heads; task += heads) {
            float weight = exponential(_mm256_set1_ps(found[task].peak - peak))[0];
            total += weight * found[task].total;
            for (int64_t at = 0; at < size; at++) own[at] += weight * mixed[task * size + at];
        }
        for (int64_t at = 0; at < size; at++) own[at] /= total;
    }
    free(found);
    return 1;
}

/* The K best of the router's scores, with their gates. Whatever the scores, they are K different experts. */
static void route(const Layer *layer, const float *scores, int64_t *chosen, float *gates) {
    const int64_t count = layer->router->rows;
    char taken[count];
    memset(taken, 0, count);
    for (int64_t rank = 0; rank < layer->top_k; rank++) {
        int64_t best = -1;
        for (int64_t expert = 0; expert < count; expert++)
            if (!taken[expert] && (best < 0 || scores[expert] > scores[best] || isnan(scores[expert])))
                best = expert;
        taken[chosen[rank] = best] = 1;
    }
    float weights[count], total = 0;
    for (int64_t expert = 0; expert < count; expert++) {
        if (layer->among_chosen && !taken[expert]) continue;
        total += weights[expert] = exponential(_mm256_set1_ps(scores[expert] - scores[chosen[0]]))[0];
    }
    for (int64_t rank = 0; rank < layer->top_k; rank++) gates[rank] = weights[chosen[rank]] / total;
}

/* Adds the experts' gated sum to `stream`. `inner` has room for [K, 2 I], and `outputs` for [K, D]. */
static void add_experts(const Layer *layer, const float *x, const int64_t *chosen, const float *gates,
                        float *inner, float *outputs, float *stream, int threads) {
    const int64_t count = layer->top_k, width = layer->down->rows, features = layer->down->columns;
    Product products[2 * count], *next = products;
    for (int64_t rank = 0; rank < count; rank++) {
        float *own = inner + 2 * rank * features;
        if (layer->gate) *next++ = (Product){layer->gate + chosen[rank], 1, x, own};
        *next++ = (Product){layer->up + chosen[rank], 1, x, layer->gate ? own + features : own};
    }
    run_products(products, next - products, threads);
    for (int64_t rank = 0; rank < count; rank++) {
        float *own = inner + 2 * rank * features;
        for (int64_t at = 0; at < features; at += 8) {
            __m256 gate = _mm256_loadu_ps(own + at);
            _mm256_storeu_ps(own + at,
                             gate / (1 + exponential(-gate)) * _mm256_loadu_ps(own + features + at));
        }
        products[rank] = (Product){layer->down + chosen[rank], 1, own, outputs + rank * width};
    }
    run_products(products, count, threads);
    for (int64_t rank = 0; rank < count; rank++) {
        float gate = gates[rank] * layer->multiplier;
        for (int64_t at = 0; at < width; at++) stream[at] += gate * outputs[rank * width + at];
    }
}

/* x [D] to y [D]. Keys and values are [length, G, E], and it writes the last of each. Returns 0 if memory ran
 * out. */
int run_token(const Layer *layer, const bfloat16 *x, const float *tables, bfloat16 *keys, bfloat16 *values,
              int64_t length, bfloat16 *y, int threads) {
    const int64_t width = layer->output->rows, shared = layer->key->rows, count = layer->top_k;
    const int64_t experts = layer->router ? layer->router->rows : 0,
                  features = 2 * count * layer->down->columns;
    float *stream =
        malloc(((2 + count) * width + layer->query->rows + 2 * shared + features + experts) * sizeof(float));
    if (!stream) return 0;
    float *normed = stream + width, *outputs = normed + width, *query = outputs + count * width;
    float *key = query + layer->query->rows, *value = key + shared, *inner = value + shared,
          *scores = inner + features;

    for (int64_t at = 0; at < width; at++) stream[at] = widened(x[at]);
    normalize(stream, layer->input_norm, width, layer->epsilon, normed);
    run_products((Product[]){{layer->query, 1, normed, query},
                             {layer->key, 1, normed, key},
                             {layer->value, 1, normed, value}},
                 3, threads);
    rotate(layer, query, layer->query->rows / layer->head_size, layer->query_norm, tables);
    rotate(layer, key, shared / layer->head_size, layer->key_norm, tables);
    for (int64_t at = 0; at < shared; at++) {
        keys[(length - 1) * shared + at] = rounded(key[at]);
        values[(length - 1) * shared + at] = rounded(value[at]);
    }
    if (!attend(layer, query, keys, values, length, threads)) {
        free(stream);
        return 0;
    }
    run_products(&(Product){layer->output, 1, query, outputs}, 1, threads);
    for (int64_t at = 0; at < width; at++) stream[at] += (float)layer->multiplier * outputs[at];

    int64_t chosen[count];
    float gates[count];
    normalize(stream, layer->mlp_norm, width, layer->epsilon, normed);
    if (layer->router) {
        run_products(&(Product){layer->router, 1, normed, scores}, 1, threads);
        route(layer, scores, chosen, gates);
    } else {
        chosen[0] = 0, gates[0] = 1;
    }
    add_experts(layer, normed, chosen, gates, inner, outputs, stream, threads);
    for (int64_t at = 0; at < width; at++) y[at] = rounded(stream[at]);
    free(stream);
    return 1;
}
