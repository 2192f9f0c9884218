/* float32 arithmetic for any processor. */
#include "job.h"

typedef float real;
#define LANES 4
#define WORK work_float
#include "body.h"
