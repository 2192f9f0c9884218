/* float32 arithmetic with AVX2, FMA and F16C. module.c calls it only where the processor has them. */
#include "job.h"

#ifdef __x86_64__
#include <immintrin.h>

#ifdef __clang__
#pragma clang attribute push(__attribute__((target("avx2,fma,f16c"))), apply_to = function)
#else
#pragma GCC target("avx2,fma,f16c")
#endif

typedef float real;
#define AVX2
#define LANES 8
#define WORK work_avx2
#include "body.h"

#ifdef __clang__
#pragma clang attribute pop
#endif
#endif
