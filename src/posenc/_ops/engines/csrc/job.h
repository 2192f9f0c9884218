/* One call of a kernel, as module.c describes it to each build of body.h. */
#pragma once

#include <math.h>
#include <stdbool.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>

#define MAX_DIMS 64

#if defined(__x86_64__) && (__GNUC__ >= 10 || __clang_major__ >= 10)
#define HAS_AVX512_BUILD
#endif

/* cpu.py holds the same numbering. */
enum dtype { FLOAT32, FLOAT16, BFLOAT16, FLOAT64 };
enum layout { INTERLEAVED, SIN_COS, COS_SIN };

/* One axis of an input and its output. Strides are in bytes. */
struct axis {
    int64_t size, in, out;
};

/* A tensor seen as (row, slice, position, channel), with adjacent channels. Each row has positions of its own; the
 * slices of a row (heads, or batch entries that share positions) all take the same angles. */
struct operand {
    const char *in; /* NULL when a bare table is wanted */
    char *out;
    struct axis row, position;
    struct axis inner, outer[MAX_DIMS]; /* the slices: the axis with the shortest stride, and the others */
    int outer_dims;
    int64_t outer_size;
};

struct job {
    bool rotation; /* or else the sinusoid */
    enum dtype dtype;
    enum layout layout;
    int64_t rows, length, width, pairs;

    /* Angles are computed from these (see angles.py) ... */
    const int64_t *turns;  /* (rows or 1, 2, axes, pairs) */
    const void *positions; /* (rows or 1, length, axes) of int64 or double; NULL for 0, 1, 2, ... */
    int64_t axes, offset;
    bool fractional, turns_per_row, positions_per_row;
    /* ... or read from these, (rows or 1, length, pairs), by positions_per_row. */
    const void *cos, *sin;

    double cos_gain, sin_gain, input_scale;
    const void *queries; /* if not NULL, the output is the rotated keys' scores with these; see score.h */
    int64_t group;
    int64_t bytes; /* of all the inputs */
    int count;
    struct operand operands[2];
};

/* Do share `thread` out of `threads` of the job. False means that memory ran out. */
typedef bool worker(const struct job *job, int thread, int threads);
worker work_float, work_double, work_avx2, work_avx512;
